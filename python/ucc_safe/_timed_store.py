"""A store whose calls end in time, even if its host is frozen or cut off."""

import math
import threading
from collections.abc import Callable
from typing import Any

from torch._C._distributed_c10d import Store
from torch.distributed import DistStoreError

_SLICE_SECONDS = 0.1


class TimedStore:
    """Calls the store on threads, since torch's stores ignore their timeout and Ctrl-C then.

    A call raises DistStoreError if the store fails, or does not answer within `seconds`.
    """

    def __init__(self, store: Store, seconds: float) -> None:
        self.store, self._seconds = store, seconds
        self._stuck: threading.Thread | None = None
        self._error: Exception | None = None

    @property
    def answers(self) -> bool:
        """False while an earlier call hangs, and for good once one has failed."""
        return not self._error and not (self._stuck and self._stuck.is_alive())

    def get(self, key: str) -> str | None:
        value = self._call(lambda: self.store.get(key) if self.store.check([key]) else None)
        return None if value is None else str(value.decode(errors="replace"))

    def set(self, key: str, value: str = "1") -> None:
        self._call(lambda: self.store.set(key, value))

    def add(self, key: str, amount: int) -> int:
        return int(self._call(lambda: self.store.add(key, amount)))

    def compare_set(self, key: str, expected: str, value: str) -> str:
        """Returns what the key holds afterwards. A missing key counts as ""."""
        result = self._call(lambda: self.store.compare_set(key, expected, value))
        return str(result.decode(errors="replace"))

    def _call(self, function: Callable[[], Any]) -> Any:
        results = []

        def run() -> None:
            try:
                results.append(function())
            except Exception as error:
                self._error = error

        if not self._error:  # A TCPStore never reconnects, and logs each try at length.
            thread = threading.Thread(target=run, name="ucc_safe:store", daemon=True)
            thread.start()
            # In slices, so that time spent suspended does not count.
            for _ in range(math.ceil(self._seconds / _SLICE_SECONDS)):
                thread.join(_SLICE_SECONDS)
                if results:
                    return results[0]
                if not thread.is_alive():
                    break
            self._stuck = thread
        reason = str(self._error).partition("\n")[0]
        raise DistStoreError(
            f"the store has failed: {reason}"
            if self._error
            else f"the store did not answer within {self._seconds:g} s"
        )
