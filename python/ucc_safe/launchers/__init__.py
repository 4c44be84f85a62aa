"""Joins a job in the same way under torchrun, srun, mpirun or no launcher at all."""

from __future__ import annotations

import os
from datetime import timedelta
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qs, urlparse

from . import mpich, openmpi, slurm
from .launch import Launch, StoreLocation, detect, integer

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

__all__ = ["Launch", "detect", "init", "open_store"]

_STORE_LOCATORS = {
    "openmpi": openmpi.store_location,
    "mpich": mpich.store_location,
    "slurm": slurm.store_location,
}


def init(**kwargs: Any) -> Launch:
    """Calls `init_process_group` with the rank, size and rendezvous that the launcher implies.

    `kwargs` are passed on and override what was detected. The backend defaults to "ucc_safe".
    """
    import torch.distributed as dist  # Not at the top: the doctor must run without torch.

    if dist.is_initialized():
        raise ValueError("the default process group exists already: destroy it first")
    launch = detect()
    given = {name: value for name, value in kwargs.items() if value is not None}
    options = {"backend": "ucc_safe", **_rank_and_size(launch, given), **given}
    if "store" not in options and "init_method" not in options:
        timeout = options.get("timeout", dist.default_pg_timeout)
        options["store"] = _find_store(launch, options["rank"], options["world_size"], timeout)
    dist.init_process_group(**options)
    return Launch(dist.get_rank(), dist.get_world_size(), launch.local_rank, launch.launcher)


def _rank_and_size(launch: Launch, given: dict[str, Any]) -> dict[str, int]:
    """Returns defaults for the `rank` and `world_size` arguments."""
    defaults = {"rank": launch.rank, "world_size": launch.world_size}
    if defaults.keys() & parse_qs(urlparse(given.get("init_method", "")).query):
        return {}
    if launch.launcher != "none" or given.get("world_size") == 1:
        return defaults
    not_given = [key for key in defaults if key not in given]
    found = {key: integer(key.upper(), 0) for key in not_given if os.environ.get(key.upper())}
    missing = [key for key in not_given if key not in found]
    # With only one of the two, every process would silently train alone.
    if len(missing) == 1 and found.get("world_size") != 1:
        raise ValueError(f"set {missing[0].upper()} too, or pass {missing[0]}")
    return defaults | found


def open_store(launch: Launch, timeout: timedelta) -> Store:
    """Returns the store that `init()` would use, without creating a process group."""
    from torch._C._distributed_c10d import TCPStore

    if (store := _find_store(launch, launch.rank, launch.world_size, timeout)) is not None:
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


def _find_store(launch: Launch, rank: int, size: int, timeout: timedelta) -> Store | None:
    """Returns None where torch's default, env://, applies."""
    from torch._C._distributed_c10d import HashStore

    from . import store_discovery

    if size == 1:
        return HashStore()
    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    can_ask_launcher = launch.launcher in _STORE_LOCATORS and size == launch.world_size
    if host and port and not (can_ask_launcher and rank == launch.rank):
        return None
    if not can_ask_launcher:
        raise ValueError(
            f"cannot tell where {size} ranks should meet: set MASTER_ADDR and "
            "MASTER_PORT to rank 0's host and a free port there, or pass init_method or store"
        )
    if host and port:  # Users set both when asking the launcher fails, so do not ask it.
        location = StoreLocation(host, launch.launcher, serves=launch.rank == 0)
    else:
        location = _STORE_LOCATORS[launch.launcher](host or None, timeout.total_seconds())
    if port:
        port_number = integer("MASTER_PORT", 1, 65535)
        return store_discovery.open_at_port(location, port_number, size, timeout)
    return store_discovery.open_at_any_port(location, launch, timeout)
