"""The private parts of torch that we use, and how they differ from 2.11 to 2.14."""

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


def hide_plugin_from_other_jobs(name: str) -> None:
    """Up to 2.13, any plugin in Backend._plugins.keys() breaks a backend such as "cpu:gloo"."""

    class Plugins(dict[str, Any]):
        def keys(self) -> Any:
            # torch gives a "device:name" group its type only if the first key is that very name.
            config = sys._getframe(1).f_locals.get("backend_config")
            if name in getattr(config, "device_backend_map", {}).values():
                return {name: None}.keys()
            return {key: None for key in self if key != name.upper()}.keys()

    if _is_before_2_14():
        dist.Backend._plugins = Plugins(dist.Backend._plugins)


def reach_us_in_set_pg_timeout(name: str) -> None:
    """Up to 2.13, _set_pg_timeout skips every backend but NCCL's and Gloo's."""
    if not _is_before_2_14():
        return
    original = distributed_c10d._set_pg_timeout

    @functools.wraps(original)
    def set_pg_timeout(timeout: timedelta, group: dist.ProcessGroup | None = None) -> None:
        chosen = group or dist.group.WORLD
        backends = backends_of(chosen) if isinstance(chosen, dist.ProcessGroup) else []
        ours = [backend for backend in backends if backend.name() == name]
        for backend in ours:
            backend._set_default_timeout(timeout)
        if not ours or len(ours) < len(backends):
            original(timeout, group)

    distributed_c10d._set_pg_timeout = set_pg_timeout


@functools.cache
def keep_nccl_from_splitting(ours: type) -> None:
    """With device_id, torch gives new_group(backend="nccl") our backend to split, and it fails."""
    original = distributed_c10d._get_split_source

    def unless_ours(pg: dist.ProcessGroup) -> Any:
        source = original(pg)
        return None if isinstance(source, ours) else source

    distributed_c10d._get_split_source = unless_ours


def backends_of(group: dist.ProcessGroup) -> list[Any]:
    """Returns the group's backends, without the wrapper of TORCH_DISTRIBUTED_DEBUG=DETAIL."""
    backends = [group._get_backend(device) for device in group._device_types]
    return [getattr(backend, "wrapped_pg", backend) for backend in backends]


def forget_failed_init() -> None:
    """A failed init_process_group has used up a group name, so a retry would use other keys."""
    distributed_c10d._world.group_count = 0


def disown_meshes(first_name: int) -> None:
    """A mesh finds its groups by name, so an old one would take a new group for its own."""
    distributed_c10d._world.group_count = first_name
    # DTensor's caches would hand out an old mesh in place of a new one that equals it. torch's own
    # function for this is in a module that needs numpy.
    if tensor := sys.modules.get("torch.distributed.tensor"):
        tensor.DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache_clear()
        torch._C._clear_DTensor_sharding_propagator_cache()


def innermost_store(store: Store) -> Store:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store
