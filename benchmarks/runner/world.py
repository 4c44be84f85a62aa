"""One rank's view of a run."""

import itertools
import json
import socket
from datetime import timedelta
from typing import TypeVar

import torch
from torch._C._distributed_c10d import PrefixStore, Store

T = TypeVar("T")


class World:
    """Ranks agree and report through the store, never through the backend being measured."""

    def __init__(
        self, store: Store, rank: int, size: int, device: str, local_rank: int, timeout: float
    ) -> None:
        self.rank = rank
        self.size = size
        self.timeout = timedelta(seconds=timeout)
        self._store = store
        self._store.set_timeout(self.timeout)
        self._serials = itertools.count()
        self.device = torch.device("cpu")
        if device == "cuda":
            self.device = torch.device("cuda", local_rank % torch.cuda.device_count())
            torch.cuda.set_device(self.device)
        torch.set_num_threads(1)

    def describe_device(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "cpu"

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def shares_gpus(self) -> bool:
        """Whether any two ranks use one GPU. Every rank must call this."""
        if self.device.type != "cuda":
            return False
        gpu = f"{socket.gethostname()} {torch.cuda.get_device_properties(self.device).uuid}"
        return len(set(self.gather(gpu))) < self.size

    def fresh_store(self) -> Store:
        """A part of the store that nothing has used. Every rank must call this."""
        return PrefixStore(f"benchmark/{next(self._serials)}", self._store)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, which JSON must be able to hold."""
        store = self.fresh_store()
        store.set(str(self.rank), json.dumps(value))
        return [json.loads(text) for text in store.multi_get([*map(str, range(self.size))])]

    def leave(self) -> None:
        """Keeps rank 0, which may be serving the store, until no other rank needs it."""
        store = self.fresh_store()
        store.set(str(self.rank), "left")
        if self.rank == 0:
            store.wait([*map(str, range(self.size))])
