"""Wrappers and uses of torch's private API. Each says which torch versions need it."""

import functools
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed import distributed_c10d


def _is_before_2_14() -> bool:
    major, minor = torch.version.__version__.split(".")[:2]
    return (int(major), int(minor)) < (2, 14)


def fix_default_backend_type(name: str) -> None:
    """Sets the backend type of groups such as "cpu:gloo". Not needed from torch 2.14.

    Once any plugin is registered, torch leaves it undefined for a "device:backend" string without
    NCCL, even in jobs that do not use the plugin. Such a group warns when it is destroyed.
    """
    if not _is_before_2_14():
        return
    original = distributed_c10d._new_process_group_helper

    @functools.wraps(original)
    def new_process_group_helper(*args: Any, **kwargs: Any) -> Any:
        group, store = original(*args, **kwargs)
        if type(group) is dist.ProcessGroup and group.name() == "undefined":
            if name in str(distributed_c10d._world.pg_backend_config.get(group)):
                group._set_default_backend(group.BackendType.CUSTOM)
            elif list(dist.Backend._plugins) == [name.upper()]:  # What torch does without us.
                group._set_default_backend(group.BackendType.GLOO)
        return group, store

    distributed_c10d._new_process_group_helper = new_process_group_helper


def extend_set_pg_timeout(name: str) -> None:
    """Makes _set_pg_timeout reach us, and not only NCCL and Gloo. Not needed from torch 2.14."""
    if not _is_before_2_14():
        return
    original = distributed_c10d._set_pg_timeout

    @functools.wraps(original)
    def set_pg_timeout(timeout: timedelta, group: dist.ProcessGroup | None = None) -> None:
        backends = backends_of(group)
        ours = [backend for backend in backends if backend.name() == name]
        for backend in ours:
            backend._set_default_timeout(timeout)
        if not ours or len(ours) < len(backends):
            original(timeout, group)

    distributed_c10d._set_pg_timeout = set_pg_timeout


@functools.cache
def keep_nccl_from_splitting(ours: type) -> None:
    """Stops new_group(backend="nccl") from splitting our backend. Still needed in torch 2.14.

    With device_id, torch assumes that the default group's backend is NCCL.
    """
    original = distributed_c10d._get_split_source

    def unless_ours(pg: dist.ProcessGroup) -> Any:
        source = original(pg)
        return None if isinstance(source, ours) else source

    distributed_c10d._get_split_source = unless_ours


def backends_of(group: dist.ProcessGroup | None) -> list[Any]:
    """Returns the group's backends, without the wrapper of TORCH_DISTRIBUTED_DEBUG=DETAIL."""
    group = group or dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):
        return []
    backends = [group._get_backend(device) for device in group._device_types]
    return [getattr(backend, "wrapped_pg", backend) for backend in backends]


def forget_failed_init() -> None:
    """Resets the group counter, or a retry of init_process_group would use other store keys."""
    distributed_c10d._world.group_count = 0


def invalidate_meshes(first_name: int) -> None:
    """Gives new groups unused names, because an old DeviceMesh looks its groups up by name."""
    distributed_c10d._world.group_count = first_name
    # DTensor's caches could return an old mesh that equals a new one. torch's helper for clearing
    # them imports numpy, which may be missing.
    if tensor := sys.modules.get("torch.distributed.tensor"):
        tensor.DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache_clear()
        torch._C._clear_DTensor_sharding_propagator_cache()


def innermost_store(store: Store) -> Store:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store
