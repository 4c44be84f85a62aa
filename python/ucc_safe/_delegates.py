"""Creates torch's Gloo, NCCL and XCCL backends for our engines. Called from C++."""

import contextlib
import os
import threading
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from ucc_safe import _native

# We enforce timeouts. The wrapped backend's own would close connections or end the process.
_NEVER = timedelta(days=3650)

_environment_lock = threading.Lock()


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


class VendorSpec(NamedTuple):
    """The arguments for creating a vendor backend."""

    name: str
    rank: int
    ranks: list[int]  # global
    options: Any  # from copy_nccl_options
    is_pair: bool
    is_nonblocking: bool


def copy_nccl_options(options: Any) -> Any:
    """Copies, since the user may change them before NCCL starts. None if they are not NCCL's."""
    if not dist.is_nccl_available() or not isinstance(options, dist.ProcessGroupNCCL.Options):
        return None
    copy: Any = dist.ProcessGroupNCCL.Options(options.is_high_priority_stream)
    copy.config = options.config
    return copy


def wants_high_priority(options: Any) -> bool:
    asked = os.environ.get("TORCH_NCCL_HIGH_PRIORITY", "").lower() in ("1", "y", "yes", "t", "true")
    return asked or getattr(options, "is_high_priority_stream", False)


def _has_new_nccl_class() -> bool:
    """From torch 2.16."""
    return dist.is_nccl_available() and dist.ProcessGroupNCCL.__name__ == "ProcessGroupNCCL2"


def unwatched_communicator(backend: Any) -> int:
    """Returns a connected backend's ncclComm_t if its Works miss NCCL's errors, and else 0."""
    return backend._comm_ptr() if _has_new_nccl_class() else 0


def _make_nccl(device: torch.device, store: Store, spec: VendorSpec) -> object:
    nccl: Any = dist.ProcessGroupNCCL
    options = copy_nccl_options(spec.options) or nccl.Options()
    options._timeout = _NEVER
    options.group_name = spec.name
    options.global_ranks_in_group = spec.ranks
    # Futures also draw from the normal-priority stream pool, so two pairs could share a stream.
    options.is_high_priority_stream |= spec.is_pair
    if spec.is_nonblocking:
        options.config.blocking = 0
    # BLOCKING_WAIT turns off the watchdog, which would end the process on an error. It blocks
    # nothing, because we never call wait() on NCCL's work. With ASYNC_ERROR_HANDLING, the class of
    # torch 2.16 would end the process at the next call after a failed one.
    with (
        _environment_lock,
        _environment("TORCH_NCCL_BLOCKING_WAIT", "1"),
        _environment("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0"),
    ):
        if not _has_new_nccl_class():
            return nccl(store, spec.rank, len(spec.ranks), options)
        options.lazy_init = True  # Otherwise its constructor would wait for the other ranks.
        backend = nccl(store, spec.rank, len(spec.ranks), options, device)
    backend.options.lazy_init = False  # Otherwise it would ignore our request to connect.
    return backend


def _make_xccl(device: torch.device, store: Store, spec: VendorSpec) -> object:
    xccl: Any = dist.ProcessGroupXCCL
    options = xccl.Options()
    options._timeout = _NEVER
    return xccl(store, spec.rank, len(spec.ranks), options)


# The engine's name in UCC_SAFE_ENGINES, and a factory that must not wait for other ranks.
BY_DEVICE_TYPE = {"cuda": ("nccl", _make_nccl), "xpu": ("xccl", _make_xccl)}
WHY_UCC_IS_MISSING = {"cuda": _native.why_no_cuda_plugins}


def device_engines() -> Iterator[tuple[str, str, str]]:
    """Yields (device type, engine, why it is unavailable or ""). Initializes no device."""
    accelerator = torch.accelerator.current_accelerator()
    kind = accelerator.type if accelerator else ""
    if why_missing := WHY_UCC_IS_MISSING.get(kind):
        yield kind, "ucc", why_missing()
    if kind in BY_DEVICE_TYPE:
        name, _ = BY_DEVICE_TYPE[kind]
        is_built = getattr(dist, f"is_{name}_available")()
        yield kind, name, "" if is_built else f"this torch was built without {name.upper()}"


def make_vendor_backend(device: torch.device, store: Store, *spec: Any) -> object:
    _, make = BY_DEVICE_TYPE[device.type]
    return make(device, store, VendorSpec(*spec))


def identify(device: torch.device) -> str:
    """Returns a GPU's id. Ranks of one host can form a communicator only if theirs differ."""
    uuid = torch.get_device_module(device).get_device_properties(device).uuid
    may_share = os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"
    return f"{uuid} {os.environ.get('NCCL_HOSTID')} {may_share and os.getpid()}"
