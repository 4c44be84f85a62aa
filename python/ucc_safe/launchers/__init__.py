"""Joins a job in the same way under any launcher, or none at all."""

from __future__ import annotations

import os
from datetime import timedelta
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qs, urlparse

from .._replace import replacement
from .detection import detect
from .launch import ALONE, Launch, integer
from .location import StoreLocation, locate_store

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

__all__ = ["Launch", "detect", "init", "open_store"]

# A store at MASTER_PORT outlives its group, or a rank that calls init() again early could connect
# to one that is about to close.
_stores: dict[str, Store] = {}


def init(**kwargs: Any) -> Launch:
    """Calls `init_process_group` with the rank, size and rendezvous that the launcher implies.

    `kwargs` are passed on and override what was detected. The backend defaults to "ucc_safe".
    In a replacement that `ucc-safe run` has started, it joins the running job.
    """
    import torch.distributed as dist  # Not at the top: the doctor must run without torch.

    from ucc_safe._backend import check_timeout

    if dist.is_initialized():
        raise ValueError("the default process group exists already: destroy it first")
    given = {name: value for name, value in kwargs.items() if value is not None}
    for name in ("rank", "world_size"):
        if given.get(name) == -1:  # torch's default.
            del given[name]
    check_timeout(timeout := given.get("timeout", dist.default_pg_timeout))
    launch, defaults = _detect_defaults(given)
    options = {"backend": "ucc_safe", **defaults, **given}
    if os.environ.get("UCC_SAFE_RUN_STORE") and options.get("world_size") == launch.world_size:
        _init_replaceable(launch, options, timeout)
    else:
        _init(launch, options, timeout)
    return Launch(dist.get_rank(), dist.get_world_size(), launch.local_rank, launch.launcher)


def _init_replaceable(launch: Launch, options: dict[str, Any], timeout: timedelta) -> None:
    """Under `ucc-safe run --max-replacements`."""
    from torch._C._distributed_c10d import PrefixStore

    from ucc_safe import _backend, _worker, growth, recovery

    from .store import Rendezvous

    if options.get("rank") != launch.rank:
        raise ValueError("with --max-replacements, the launcher chooses the ranks")
    if _worker.current is None:
        host, port, prefix = os.environ[_worker.STORE_VARIABLE].split(" ", 2)
        store = Rendezvous(StoreLocation(host, False, int(port)), launch, timeout).open()
        _worker.current = _worker.Worker(PrefixStore(prefix, store))
    worker = _worker.current
    if worker.is_replacement and not worker.ids:
        # Commits may be far apart. The launcher ends this process if the job ends first.
        growth.join(worker.store, timeout=recovery.FOREVER, device_id=options.get("device_id"))
    else:
        _init(launch, options, timeout)
        # A later init() finds the workers of the last job, which may include replacements.
        ids = worker.ids or [str(rank) for rank in range(launch.world_size)]
        worker.enter(_backend.require(None).job, ids)


def _init(launch: Launch, options: dict[str, Any], timeout: timedelta) -> None:
    import torch.distributed as dist
    from torch._C._distributed_c10d import PrefixStore

    if "store" not in options and "init_method" not in options:
        rank, size = options["rank"], options["world_size"]
        if not 0 <= rank < size:
            raise ValueError(f"rank {rank} is out of range for a size of {size}")
        # With another size, what the launcher says about hosts is about another job.
        job = launch if size == launch.world_size else Launch(rank, size, 0, "none")
        is_ours = "ucc_safe" in replacement(options["backend"], "ucc_safe").lower()
        store = open_store(job, timeout, rank, is_ours)
        options["store"] = PrefixStore("default_pg", store)  # As env:// does.
        port = os.environ.get("MASTER_PORT") or os.environ.get("PET_MASTER_PORT")
        # Other backends would read the keys that their last group left behind.
        if port and is_ours:
            _stores[port] = store
    dist.init_process_group(**options)


def _detect_defaults(given: dict[str, Any]) -> tuple[Launch, dict[str, int]]:
    """Returns the launch, and defaults for the `rank` and `world_size` arguments."""
    keys = {"rank", "world_size"}
    in_url = keys & parse_qs(urlparse(given.get("init_method", "")).query).keys()
    needed = set() if in_url else keys - given.keys()
    missing = [key for key in needed if not os.environ.get(key.upper())]
    alone = given.get("world_size") == 1
    try:
        launch = detect()
    except ValueError:
        if not alone and (missing or needed == keys):
            raise
        launch = ALONE  # The arguments say what the launcher could not.
    defaults = {key: getattr(ALONE if alone else launch, key) for key in needed}
    if launch.launcher != "none" or alone:
        return launch, defaults
    found = {key: integer(key.upper(), 0) for key in needed if key not in missing}
    # With only one of the two, every process would silently train alone.
    if len(missing) == 1 and found.get("world_size") != 1:
        raise ValueError(f"set {missing[0].upper()} too, or pass {missing[0]}")
    return launch, defaults | found


def open_store(
    launch: Launch, timeout: timedelta, rank: int | None = None, is_guarded: bool = True
) -> Store:
    """Returns the store that `init(rank=rank)` would use, without creating a process group."""
    from torch._C._distributed_c10d import HashStore

    from .store import Rendezvous

    if launch.world_size == 1:
        return HashStore()
    location = locate_store(launch, launch.rank if rank is None else rank, timeout.total_seconds())
    return Rendezvous(location, launch, timeout).open(is_guarded)
