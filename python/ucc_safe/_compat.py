"""Wrappers and uses of torch's private API. Each says which torch versions need it."""

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed import c10d_logger, distributed_c10d

from ucc_safe._replace import replacement

DEVICE_TYPES = ["cpu", "cuda", "xpu"]
_VERSION = tuple(map(int, torch.version.__version__.split(".")[:2]))
_IS_BEFORE_2_14 = _VERSION < (2, 14)
ACCEPTS_CPU_AS_DEVICE = _VERSION >= (2, 16)  # As init_process_group's device_id.


def _around(owner: object, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces `owner.name` by the decorated function, which gets the original first."""

    def replace(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        wrapped = functools.wraps(original)(
            lambda *args, **kwargs: wrapper(original, *args, **kwargs)
        )
        setattr(owner, name, wrapped)

    return replace


def wrap_group_creation(name: str) -> None:
    """Applies UCC_SAFE_REPLACE. torch 2.16 has no other way to take over a built-in name."""

    @_around(distributed_c10d, "_new_process_group_helper")
    def new_process_group_helper(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        requested = call.arguments["backend"]
        if (created := replacement(requested, name)) != requested:
            call.arguments["backend"] = dist.Backend(created)
        if not dist.is_initialized():  # After a shrink, the default group keeps its backend's name.
            requested = (_Renaming.is_active and _Renaming.backend) or requested
            _Renaming.backend = requested if created == name else ""
        elif created == name and requested == "gloo":
            call.arguments["device_id"] = None  # Otherwise it sets up NCCL, and waits for GPUs.
        group, store = original(*call.args, **call.kwargs)
        if type(group) is not dist.ProcessGroup:
            return group, store
        if created != requested:
            distributed_c10d._world.pg_map[group] = (requested, store)
        if _IS_BEFORE_2_14 and group.name() == "undefined":
            _set_backend_type(group, name)
        if created not in (requested, name):  # split_group() expects this to agree with pg_map.
            distributed_c10d._world.pg_backend_config[group] = str(dist.BackendConfig(requested))
        return group, store

    @_around(distributed_c10d, "_new_process_group_helper")
    def forget_failed_init(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Otherwise a retry would use other store keys than the ranks that have not failed."""
        try:
            return original(*args, **kwargs)
        except BaseException:
            backend = inspect.signature(original).bind(*args, **kwargs).arguments["backend"]
            may_be_ours = name in backend or os.environ.get("UCC_SAFE_REPLACE")
            if may_be_ours and not dist.is_initialized():
                distributed_c10d._world.group_count = 0
            raise


def _set_backend_type(group: dist.ProcessGroup, name: str) -> None:
    """For groups such as "cpu:gloo". Not needed from torch 2.14.

    Once any plugin is registered, torch leaves it undefined for a "device:backend" string without
    NCCL, even in jobs that do not use the plugin. Such a group warns when it is destroyed.
    """
    if name in str(distributed_c10d._world.pg_backend_config.get(group)):
        group._set_default_backend(group.BackendType.CUSTOM)
    elif list(dist.Backend._plugins) == [name.upper()]:  # What torch does without us.
        group._set_default_backend(group.BackendType.GLOO)


def end_coalescing_on_error(name: str) -> None:
    """Up to torch 2.16 an exception leaves the block open, and later allreduces do nothing."""

    @_around(distributed_c10d, "_coalescing_manager")
    @contextlib.contextmanager
    def coalescing_manager(
        original: Callable[..., Any],
        group: Any = None,
        device: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Iterator[Any]:
        group = group or distributed_c10d._get_default_group()
        is_nested = group in distributed_c10d._world.pg_coalesce_state
        try:
            with original(group, device, *args, **kwargs) as manager:
                yield manager
        except BaseException:
            if not is_nested and any(backend.name() == name for backend in backends_of(group)):
                distributed_c10d._world.pg_coalesce_state.pop(group, None)
                if device and group._get_backend(device).name() == name:
                    group._end_coalescing(device)
            raise

    vars(dist)["_coalescing_manager"] = distributed_c10d._coalescing_manager


def accept_any_backend(name: str) -> None:
    """Extends two functions that torch keeps to built-in backends. Not needed from torch 2.14."""
    if not _IS_BEFORE_2_14:
        return

    @_around(distributed_c10d, "monitored_barrier")
    def monitored_barrier(
        original: Callable[..., None],
        group: Any = None,
        timeout: timedelta | float | None = None,
        wait_all_ranks: bool = False,
    ) -> None:
        if not any(backend.name() == name for backend in backends_of(group, "cpu")):
            return original(group, timeout, wait_all_ranks)
        timeout = timedelta(seconds=timeout) if isinstance(timeout, float) else timeout
        group = group or dist.group.WORLD
        group.monitored_barrier(
            dist.constants.default_pg_timeout if timeout is None else timeout, wait_all_ranks
        )

    dist.monitored_barrier = distributed_c10d.monitored_barrier

    @_around(distributed_c10d, "_set_pg_timeout")
    def set_pg_timeout(
        original: Callable[..., None], timeout: timedelta, group: dist.ProcessGroup | None = None
    ) -> None:
        backends = backends_of(group)
        ours = [backend for backend in backends if backend.name() == name]
        for backend in ours:
            backend._set_default_timeout(timeout)
        if not ours or len(ours) < len(backends):
            original(timeout, group)


@functools.cache
def adapt_to(native: Any) -> None:
    """Wraps what matters only once a ucc_safe group exists. All is still needed in torch 2.16."""
    # Imported here, to keep `import torch` fast.
    from torch.distributed._shard.sharded_tensor.api import ShardedTensor

    from ucc_safe.errors import Error

    def ours_in(group: dist.ProcessGroup | None) -> list[Any]:
        return [backend for backend in backends_of(group) if isinstance(backend, native.Backend)]

    @_around(ShardedTensor, "_get_preferred_device")
    def prefer_present_device(original: Callable[..., Any], self: Any) -> Any:
        """torch picks the first accelerator type that we register, even if the host has none."""
        if dist.get_backend(self._process_group) != "ucc_safe":
            return original(self)
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")

    @_around(ShardedTensor, "gather")
    def gather_to_any_device(
        original: Callable[..., None],
        self: Any,
        dst: int = 0,
        out: torch.Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """torch sends all shards from the preferred device, whatever the device of `out`."""
        device = self._get_preferred_device()
        if out is None or out.device.type == device.type or not ours_in(self._process_group):
            return original(self, dst, out, *args, **kwargs)
        staged = torch.empty_like(out, device=device)
        original(self, dst, staged, *args, **kwargs)
        out.copy_(staged)

    @_around(distributed_c10d, "_get_split_source")
    def never_split_ours(original: Callable[..., Any], *args: Any) -> Any:
        """With device_id, new_group(backend="nccl") assumes that the default group is NCCL."""
        source = original(*args)
        return None if isinstance(source, native.Backend) else source

    @_around(distributed_c10d, "_create_process_group_wrapper")
    def never_wrap_ours(
        original: Callable[..., Any], wrapped_pg: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """The wrapper of TORCH_DISTRIBUTED_DEBUG=DETAIL repeats our checks, but can hang."""
        is_ours = isinstance(wrapped_pg, native.Backend)
        return wrapped_pg if is_ours else original(wrapped_pg, *args, **kwargs)

    @_around(distributed_c10d, "_process_group_name")
    def name_group(original: Callable[..., str], ranks: list[int], use_hashed_name: bool) -> str:
        if not dist.is_initialized() and not _Renaming.is_active:
            _Renaming.suffix = ""  # A new job, whose ranks may have different histories.
        name = original(ranks, use_hashed_name) + _Renaming.suffix
        # torch tells a backend only of its own groups, but ranks compare every new_group() call.
        if ranks and not use_hashed_name and (ours := ours_in(None)):
            with contextlib.suppress(Error):  # In a forked child.
                if job := ours[0].job:
                    native.note_group_name(job, name, [int(rank) for rank in ranks])
        return name

    @_around(distributed_c10d, "_finalize_shrunk_group")
    def finish_shrink_group(
        original: Callable[..., Any], info: Any, excluded: Any, backend: Any, *args: Any
    ) -> Any:
        """torch lists the members of a shrunk default group by their former ranks."""
        if not isinstance(backend, native.Backend):
            return original(info, excluded, backend, *args)
        tag = backend.job and backend.job.id  # A job shrinks to each size at most once here.
        with (
            new_group_names(backend.size(), tag)
            if info["is_default_group"]
            else _uncounted_name(info["process_group"])
        ):
            group = original(info, excluded, backend, *args)
        members = native.status(backend)["ranks"]
        distributed_c10d._world.pg_group_ranks[group] = {rank: i for i, rank in enumerate(members)}
        return group

    @_around(dist.ProcessGroup, "_get_sequence_number_for_group")
    def count_calls(original: Callable[..., int], group: dist.ProcessGroup) -> int:
        """torch refuses to ask a backend that is not built in."""
        ours = ours_in(group)
        return int(ours[0].calls_made) if ours else original(group)

    if hasattr(distributed_c10d, "_maybe_attach_flight_recorder"):  # From torch 2.15.

        @_around(distributed_c10d, "_maybe_attach_flight_recorder")
        def attach_recorder(original: Callable[..., None], group: Any, *args: Any) -> None:
            """We write the dump. torch's hook imports Inductor for seconds, and can crash."""
            ours = ours_in(group)
            for backend in ours:
                backend.offers_abort_hooks = False
            original(group, *args)
            for backend in ours:
                backend.offers_abort_hooks = True

    if not dist.is_nccl_available():

        @_around(c10d_logger, "_get_msg_dict")
        def describe_call(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            """Logging an error in a group named "nccl" asks for NCCL's version, which fails."""
            with contextlib.suppress(AttributeError):
                return original(*args, **kwargs)
            return {}

    def share(original: Callable[..., Any], storage: Any, *args: Any, **kwargs: Any) -> Any:
        """Moving a storage to shared memory frees its old memory, which a call may be using."""
        move = functools.partial(original, storage, *args, **kwargs)
        is_moved = storage.device.type == "cpu" and storage.nbytes() and not storage.is_shared()
        return native.move_storage(storage, move) if is_moved else move()

    for method in ("_share_fd_cpu_", "_share_filename_cpu_"):
        _around(torch.UntypedStorage, method)(share)


class _Renaming:
    is_active = False  # True while a default group is being replaced.
    suffix = ""  # Appended to the name of every new group.
    backend = ""  # The backend name that the program gave for the default group, if that is ours.


@contextlib.contextmanager
def new_group_names(size: int, tag: int | None) -> Iterator[None]:
    """Gives a new default group, and all its subgroups, names that no earlier group had.

    An old DeviceMesh looks its groups up by name. `tag` must be the same on all ranks, and new for
    this size. A rank that is alone passes None.
    """
    _clear_dtensor_caches()
    unique = os.urandom(8).hex() if tag is None else f"{tag:x}"
    _Renaming.suffix, _Renaming.is_active = f"_shrunk{size}_{unique}", True
    try:
        yield
    finally:
        _Renaming.is_active = False


def _clear_dtensor_caches() -> None:
    """They are keyed by meshes, which compare equal even if this rank has moved within them.

    torch's helper clears only some, and imports numpy, which may be missing.
    """
    tensor = sys.modules.get("torch.distributed.tensor")
    if tensor is None or not hasattr(tensor, "DTensor"):
        return
    tensor.DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache_clear()
    torch._C._clear_DTensor_sharding_propagator_cache()
    tensor._redistribute._gen_transform_infos.cache_clear()
    tensor._redistribute.clear_redistribute_planner_cache()


@contextlib.contextmanager
def _uncounted_name(shrunk: dist.ProcessGroup) -> Iterator[None]:
    """For a group that not all ranks make.

    torch names groups by counting them, and from 2.14 it would count this one on its members alone.
    """
    count, suffix = distributed_c10d._world.group_count, _Renaming.suffix
    _Renaming.suffix = f"_from_{shrunk.group_name}"
    try:
        yield
    finally:
        distributed_c10d._world.group_count, _Renaming.suffix = count, suffix


def backends_of(group: dist.ProcessGroup | None, device_type: str | None = None) -> list[Any]:
    group = group or dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):
        return []
    return [
        group._get_backend(device)
        for device in group._device_types
        if device_type in (None, device.type)
    ]


def remove_rank_prefix() -> None:
    """Each init_process_group wraps sys.excepthook again, to put its rank before every line."""
    if getattr(sys.excepthook, "__name__", "") == "_distributed_excepthook":
        closure = inspect.getclosurevars(sys.excepthook).nonlocals
        sys.excepthook = closure.get("old_hook", sys.excepthook)


def innermost_store(store: Store) -> Store:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store
