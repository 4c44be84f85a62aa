"""Creates a backend that shares nothing with the default group, and that torch does not list."""

from datetime import timedelta
from typing import Any

from torch._C._distributed_c10d import Store

from ucc_safe import _compat, _delegates, _exit_hooks, _native, _registration


def create(store: Store, name: str, rank: int, size: int, timeout: timedelta) -> Any:
    native = _native.load()
    native.locate_ucc(_native.ucc_libraries())
    _compat.adapt_to(native)
    _exit_hooks.install()
    _registration.at_exit = _exit_hooks.at_exit
    return native.create(
        store=store,
        name=name,
        rank=rank,
        ranks=list(range(size)),
        timeout=timeout.total_seconds(),
        is_world=True,
        world_size=size,
        job=None,
        members=[],
        device_engines=[native.DeviceEngine(*engine) for engine in _delegates.device_engines()],
        vendor_options=None,
    )
