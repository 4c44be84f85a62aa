"""Builds torch's own backends for the engines that delegate to them."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from ucc_safe import _native

# Deadlines are ours. One of the delegate's own would close connections or end the process.
_NEVER = timedelta(days=3650)

_changing_environment = threading.Lock()


def make_gloo(store: Store, rank: int, size: int, address: str) -> object:
    if not dist.is_gloo_available():
        raise RuntimeError("this torch was built without Gloo")
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._timeout = _NEVER
    options._threads = 1
    named = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0].strip()
    where = {"interface": named} if named else {"hostname": address}
    options._devices = [gloo.create_device(**where, lazy_init=False)]
    return gloo(store, rank, size, options)


@contextlib.contextmanager
def _environment(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


class Communicator(NamedTuple):
    """What is wanted of a device's backend."""

    name: str
    rank: int
    ranks: list[int]  # global
    options: Any  # from copy_nccl_options
    is_pair: bool
    is_nonblocking: bool


def copy_nccl_options(options: Any) -> Any:
    """Returns None for any other options. Programs reuse theirs, and NCCL may start much later."""
    if not dist.is_nccl_available() or not isinstance(options, dist.ProcessGroupNCCL.Options):
        return None
    copy: Any = dist.ProcessGroupNCCL.Options(options.is_high_priority_stream)
    copy.config = options.config
    return copy


def wants_high_priority(options: Any) -> bool:
    asked = os.environ.get("TORCH_NCCL_HIGH_PRIORITY", "").lower() in ("1", "y", "yes", "t", "true")
    return asked or getattr(options, "is_high_priority_stream", False)


def _make_nccl(store: Store, wanted: Communicator) -> object:
    nccl: Any = dist.ProcessGroupNCCL
    options = copy_nccl_options(wanted.options) or nccl.Options()
    options._timeout = _NEVER
    options.group_name = wanted.name
    options.global_ranks_in_group = wanted.ranks
    # Futures go through the pool of ordinary streams, so two pairs might get the same one there.
    options.is_high_priority_stream |= wanted.is_pair
    if wanted.is_nonblocking:
        options.config.blocking = 0
    # Only the constructor reads this, and then starts no watchdog, which would end the process on
    # an error. Nothing blocks, because we never call wait() on its work.
    with _changing_environment, _environment("TORCH_NCCL_BLOCKING_WAIT", "1"):
        return nccl(store, wanted.rank, len(wanted.ranks), options)


def _make_xccl(store: Store, wanted: Communicator) -> object:
    xccl: Any = dist.ProcessGroupXCCL
    options = xccl.Options()
    options._timeout = _NEVER
    return xccl(store, wanted.rank, len(wanted.ranks), options)


def _unless_built(library: str) -> Callable[[], str]:
    is_built = getattr(dist, f"is_{library}_available")
    return lambda: "" if is_built() else f"this torch was built without {library.upper()}"


class Delegate(NamedTuple):
    name: str  # as in UCC_SAFE_ENGINES
    why_missing: Callable[[], str]
    make: Callable[[Store, Communicator], object]  # must not wait for other ranks


BY_DEVICE_TYPE = {
    "cuda": Delegate("nccl", _unless_built("nccl"), _make_nccl),
    "xpu": Delegate("xccl", _unless_built("xccl"), _make_xccl),
}
WHY_UCC_IS_MISSING = {"cuda": _native.why_no_cuda_plugins}


def device_engines() -> Iterator[tuple[str, str, str]]:
    """Yields a type of device, an engine for it and why that is missing, and opens no device."""
    accelerator = torch.accelerator.current_accelerator()
    kind = accelerator.type if accelerator else ""
    if why_missing := WHY_UCC_IS_MISSING.get(kind):
        yield kind, "ucc", why_missing()
    if delegate := BY_DEVICE_TYPE.get(kind):
        yield kind, delegate.name, delegate.why_missing()


def make_vendor_backend(device: torch.device, store: Store, *wanted: Any) -> object:
    return BY_DEVICE_TYPE[device.type].make(store, Communicator(*wanted))


def identify(device: torch.device) -> str:
    """Two ranks of one host may share a communicator only if this differs."""
    uuid = torch.get_device_module(device).get_device_properties(device).uuid
    may_share = os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"
    return f"{uuid} {os.environ.get('NCCL_HOSTID')} {may_share and os.getpid()}"
