"""Joins a job in the same way under torchrun, srun, mpirun or no launcher at all."""

from __future__ import annotations

import os
from datetime import timedelta
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qs, urlparse

from . import mpich, openmpi, slurm
from .launch import Launch, MeetingPlace, detect, integer

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

__all__ = ["Launch", "detect", "init", "open_store"]


def init(**kwargs: Any) -> Launch:
    """Calls `init_process_group` with the rank, size and rendezvous that the launcher implies.

    `kwargs` are passed on and win over what was found. The backend defaults to "ucc_safe".
    """
    import torch.distributed as dist  # Not at the top: `import torch` imports this package.

    if dist.is_initialized():
        raise ValueError("the default process group exists already: destroy it first")
    launch = detect()
    given = {name: value for name, value in kwargs.items() if value is not None}
    options = {"backend": "ucc_safe", **_place(launch, given), **given}
    if "store" not in options and "init_method" not in options:
        options |= _rendezvous(launch, options)
    dist.init_process_group(**options)
    return Launch(dist.get_rank(), dist.get_world_size(), launch.local_rank, launch.launcher)


def _place(launch: Launch, given: dict[str, Any]) -> dict[str, int]:
    """Returns `rank` and `world_size`, as far as the caller's arguments may leave them open."""
    place = {"rank": launch.rank, "world_size": launch.world_size}
    if place.keys() & parse_qs(urlparse(given.get("init_method", "")).query):
        return {}
    if launch.launcher != "none" or given.get("world_size") == 1:
        return place
    left_open = [key for key in place if key not in given]
    found = {key: integer(key.upper(), 0) for key in left_open if os.environ.get(key.upper())}
    missing = [key for key in left_open if key not in found]
    # Half a place is a mistake, and every process would train alone.
    if len(missing) == 1 and found.get("world_size") != 1:
        raise ValueError(f"set {missing[0].upper()} too, or pass {missing[0]}")
    return place | found


def open_store(launch: Launch, timeout: timedelta) -> Store:
    """Returns the store on which `init()` would meet, without making a process group."""
    from torch._C._distributed_c10d import TCPStore

    options = {"rank": launch.rank, "world_size": launch.world_size, "timeout": timeout}
    found = _rendezvous(launch, options)
    if "store" in found:
        store: Store = found["store"]
        return store
    # Not torch's env://, which waits for all ranks and then cannot say who is missing.
    serves = launch.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    return TCPStore(
        os.environ["MASTER_ADDR"],
        integer("MASTER_PORT", 1, 65535),
        is_master=serves,
        timeout=timeout,
        wait_for_workers=False,
    )


def _rendezvous(launch: Launch, options: dict[str, Any]) -> dict[str, Any]:
    """Returns the `store` or `init_method` argument."""
    import torch.distributed as dist

    from . import beacon

    if options["world_size"] == 1:
        return {"store": dist.HashStore()}  # type: ignore[attr-defined]
    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    knows_place = launch.launcher in _MEETING_PLACES and options["world_size"] == launch.world_size
    if host and port and not (knows_place and options["rank"] == launch.rank):
        return {"init_method": "env://"}
    if not knows_place:
        raise ValueError(
            f"cannot tell where {options['world_size']} ranks should meet: set MASTER_ADDR and "
            "MASTER_PORT to rank 0's host and a free port there, or pass init_method or store"
        )
    timeout: timedelta = options.get("timeout", dist.default_pg_timeout)
    if host and port:  # The remedy for a launcher that cannot be asked.
        place = MeetingPlace(host, launch.launcher, serves=launch.rank == 0)
    else:
        place = _MEETING_PLACES[launch.launcher](host or None, timeout.total_seconds())
    if port:
        port_number = integer("MASTER_PORT", 1, 65535)
        return {"store": beacon.meet_at_port(place, port_number, launch.world_size, timeout)}
    return {"store": beacon.meet(place, launch, timeout)}


_MEETING_PLACES = {
    "openmpi": openmpi.meeting_place,
    "mpich": mpich.meeting_place,
    "slurm": slurm.meeting_place,
}
