"""A store whose calls end in time, even if its host is frozen or cut off."""

import math
import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar

from torch._C._distributed_c10d import Store
from torch.distributed import DistStoreError

T = TypeVar("T")

_SLICE_SECONDS = 0.1


def call_on_thread(function: Callable[[], T]) -> futures.Future[T]:
    """For store calls, which ignore their timeout and Ctrl-C if the store's host is frozen."""
    future: futures.Future[T] = futures.Future()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    # Not an executor, whose threads are joined at exit.
    threading.Thread(target=run, name="ucc_safe:store", daemon=True).start()
    return future


class TimedStore:
    """A call raises DistStoreError if the store fails, or does not answer within `seconds`.

    Later calls raise at once while that one hangs, and for good if it has failed: a TCPStore serves
    one call at a time, and never reconnects.
    """

    def __init__(self, store: Store, seconds: float) -> None:
        self._store, self._seconds = store, seconds
        self._last_call: futures.Future[Any] | None = None

    def get(self, key: str) -> str | None:
        value = self._call(lambda: self._store.get(key) if self._store.check([key]) else None)
        return None if value is None else value.decode(errors="replace")

    def set(self, key: str, value: str = "1") -> None:
        self._call(lambda: self._store.set(key, value))

    def add(self, key: str, amount: int) -> int:
        return self._call(lambda: self._store.add(key, amount))

    def compare_set(self, key: str, expected: str, value: str) -> str:
        """Returns what the key holds afterwards. A missing key counts as ""."""
        result = self._call(lambda: self._store.compare_set(key, expected, value))
        return result.decode(errors="replace")

    def _call(self, function: Callable[[], T]) -> T:
        if self._last_call:
            self._result(self._last_call)
        call = call_on_thread(function)
        # In slices, so that time spent suspended does not count.
        for _ in range(math.ceil(self._seconds / _SLICE_SECONDS)):
            if futures.wait([call], _SLICE_SECONDS).done:
                break
        self._last_call = call
        return self._result(call)

    def _result(self, call: futures.Future[T]) -> T:
        if not call.done():
            raise DistStoreError(f"the store did not answer within {self._seconds:g} s")
        if error := call.exception():
            raise DistStoreError("the store has failed: " + str(error).partition("\n")[0])
        return call.result()
