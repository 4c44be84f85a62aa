"""Creates our backend for torch, and finds it in a process group."""

import difflib
import os
import warnings
from dataclasses import dataclass
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import Store

from ucc_safe import _compat, _delegates, _exit_hooks, _native

# Variables that only the build, the tests and `ucc-safe run` use.
_BUILD_SETTINGS = (
    "RUN_",
    "BUILD_DIR",
    "CHANNEL",
    "NATIVE_",
    "SANITIZE",
    "TEST_",
    "WERROR",
    "WITH_UCC",
)

# Keeps stores written in Python alive for later groups: torch holds only their C++ bases.
_python_stores: dict[str, Store] = {}


@dataclass(frozen=True)
class ShrinkOptions:
    """Passed as pg_options by shrink(), so that the new default group reuses the job."""

    job: Any
    bootstrap_timeout: timedelta
    former: Any  # The backend that is being replaced, if abort() on it should end the shrink.


def create(options: Any, pg_options: object) -> object:
    """The factory that torch calls for each new group."""
    _exit_hooks.install()
    native = _native.load()
    native.locate_ucc(_native.ucc_libraries())
    _compat.adapt_to(native)

    is_world = not options.global_ranks_in_group
    ranks = list(range(options.group_size) if is_world else options.global_ranks_in_group)
    if not 0 <= options.group_rank < len(ranks):
        raise ValueError(f"rank {options.group_rank} is out of range for a size of {len(ranks)}")
    # A side group is the world of a job of its own, and has a name that its user chose.
    is_default = is_world and not dist.is_initialized() and options.group_id[:1].isdigit()
    name = "default_pg" if is_default else options.group_id
    if is_world:
        _python_stores.pop(name, None)
        store = _compat.innermost_store(options.store)
        if not type(store).__module__.startswith("torch._C"):
            _python_stores[name] = store
        _warn_of_unknown_settings(list(_native.settings()))
    job, timeout, parent = None, options.timeout, None if is_world else find(None)
    if isinstance(pg_options, ShrinkOptions):
        job, timeout, parent = pg_options.job, pg_options.bootstrap_timeout, pg_options.former
    elif parent:
        job = parent.job
    world = job.world if job else None
    device_engines = [] if job else list(_delegates.device_engines())
    check_timeout(timeout)
    backend = native.create(
        store=options.store,
        name=name,
        rank=options.group_rank,
        ranks=ranks,
        timeout=timeout.total_seconds(),
        is_world=is_world,
        world_size=dist.get_world_size() if dist.is_initialized() else len(ranks),
        process_rank=dist.get_rank() if dist.is_initialized() else None,
        job=job,
        members=[world[rank] for rank in ranks] if world else [],
        device_engines=[native.DeviceEngine(*engine) for engine in device_engines],
        vendor_options=_delegates.copy_nccl_options(pg_options),
        parent=parent,
        is_side=is_world and find(None) is not None,
        is_reconfigurable=is_world and getattr(options, "enable_reconfigure", False),
    )
    backend._set_default_timeout(options.timeout)
    return backend


def check_timeout(timeout: object) -> None:
    if timeout is not None and not isinstance(timeout, timedelta):
        raise TypeError(f"timeout must be a datetime.timedelta, not {timeout!r}")
    if timeout and timeout < timedelta(0):
        raise ValueError(f"timeout must not be negative, but is {timeout.total_seconds():g} s")


def create_standalone(store: Store, name: str, rank: int, size: int, timeout: timedelta) -> Any:
    """Creates a backend with a job of its own, which torch does not list as a group."""
    options = SimpleNamespace(
        store=store,
        group_id=name,
        group_rank=rank,
        group_size=size,
        global_ranks_in_group=[],
        timeout=timeout,
    )
    return create(options, None)


def _warn_of_unknown_settings(known: list[str]) -> None:
    prefix = "UCC_SAFE_"
    for name in os.environ:
        rest = name.upper().removeprefix(prefix)
        if rest != name.upper() and name not in known and not rest.startswith(_BUILD_SETTINGS):
            names = [one.removeprefix(prefix) for one in known]
            nearest = prefix + difflib.get_close_matches(rest, names, cutoff=0)[0]
            warnings.warn(
                f"ucc_safe has no setting {name!r}; the nearest is {nearest}", stacklevel=1
            )


def find(group: dist.ProcessGroup | None) -> Any:
    """Returns our backend of the group (by default the default group), or None."""
    backends = _compat.backends_of(group)
    return next((one for one in backends if isinstance(one, _native.load().Backend)), None)


def require(group: dist.ProcessGroup | None) -> Any:
    if group is None and not dist.is_initialized():
        raise ValueError('there is no default group; call dist.init_process_group("ucc_safe")')
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"this rank is not a member of the group, or it is no group: {group!r}")
    backend = find(group)
    if backend is None:
        raise ValueError("the group does not run on ucc_safe")
    return backend
