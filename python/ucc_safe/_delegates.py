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


def _make_nccl(store: Store, rank: int, size: int) -> object:
    nccl: Any = dist.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = _NEVER
    # Only the constructor reads this, and then starts no watchdog, which would end the process on
    # an error. Nothing blocks, because we never call wait() on its work.
    with _changing_environment, _environment("TORCH_NCCL_BLOCKING_WAIT", "1"):
        return nccl(store, rank, size, options)


def _make_xccl(store: Store, rank: int, size: int) -> object:
    xccl: Any = dist.ProcessGroupXCCL
    options = xccl.Options()
    options._timeout = _NEVER
    return xccl(store, rank, size, options)


def _uuid(device: torch.device) -> str:
    return str(torch.get_device_module(device).get_device_properties(device).uuid)


def _unless_built(library: str) -> Callable[[], str]:
    is_built = getattr(dist, f"is_{library}_available")
    return lambda: "" if is_built() else f"this torch was built without {library.upper()}"


class Delegate(NamedTuple):
    name: str  # as in UCC_SAFE_ENGINES
    why_missing: Callable[[], str]
    make: Callable[[Store, int, int], object]  # must not wait for other ranks
    identify: Callable[[torch.device], str] = _uuid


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


def make_for(store: Store, rank: int, size: int, device: torch.device) -> tuple[object, str]:
    delegate = BY_DEVICE_TYPE[device.type]
    identity = delegate.identify(device)
    return delegate.make(store, rank, size), identity
