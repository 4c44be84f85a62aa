"""The state of a group, for the user's program."""

from typing import Any

import torch.distributed as dist

from ucc_safe import _backend, _native


def status(group: dist.ProcessGroup | None = None) -> dict[str, Any]:
    """Returns the group's engines and health, in plain JSON types.

    engines:   for each device type, the engines in order of use; a GPU's appear with its first call
    declined:  for each engine that could not be used, which rank declined it and why
    calls:     for each engine, how many calls it has finished
    transports: those that UCX opened for the ucc engine, such as "rc_mlx5/mlx5_0:1" or "tcp/eth0"
    ranks:     the members' global ranks
    interface: the network interface, or None for a group of one
    error:     why the group has failed or lost a rank, or None
    slow:      the members that are persistently late
    """
    result: dict[str, Any] = _native.load().status(_backend.require(group))
    return result
