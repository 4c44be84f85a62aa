"""Passes JSON between the doctor's ranks through the store, which works when no engine does."""

import contextlib
import json
import os
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from .. import launchers
from .child import Deadline


class Exchange:
    def __init__(self, launch: launchers.Launch, deadline: Deadline) -> None:
        from torch._C._distributed_c10d import PrefixStore

        self._rank = launch.rank
        # torchrun keeps one store for all restarts.
        prefix = f"ucc_safe/doctor/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        store = launchers.open_store(launch, timedelta(seconds=deadline.left()))
        self.store = PrefixStore(prefix, store)

    def post(self, topic: str, value: object) -> None:
        self.store.set(f"{topic}/{self._rank}", json.dumps(value))

    def collect(self, topic: str, ranks: Iterable[int], deadline: Deadline) -> dict[int, Any]:
        """Returns what these ranks have posted by the deadline."""
        keys = {rank: f"{topic}/{rank}" for rank in ranks}
        with contextlib.suppress(RuntimeError):  # A timeout. If the store is lost, check() raises.
            self.store.wait(list(keys.values()), timedelta(seconds=deadline.left()))
        posted = {rank: key for rank, key in keys.items() if self.store.check([key])}
        return {rank: json.loads(self.store.get(key)) for rank, key in posted.items()}

    def broadcast(self, topic: str, value: object, deadline: Deadline) -> Any:
        """Returns rank 0's value."""
        if self._rank == 0:
            self.post(topic, value)
        if posted := self.collect(topic, [0], deadline):
            return posted[0]
        raise TimeoutError(f"rank 0 did not send its {topic}")
