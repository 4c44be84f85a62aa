"""Creates a backend that shares nothing with the default group, and that torch does not list."""

from datetime import timedelta
from types import SimpleNamespace
from typing import Any

from torch._C._distributed_c10d import Store

from ucc_safe import _registration


def create(store: Store, name: str, rank: int, size: int, timeout: timedelta) -> Any:
    options = SimpleNamespace(
        store=store,
        group_id=name,
        group_rank=rank,
        group_size=size,
        global_ranks_in_group=[],
        timeout=timeout,
    )
    return _registration._create(options, None)
