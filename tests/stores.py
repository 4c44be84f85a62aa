"""Stores written in Python, sound and otherwise, for ranks that are threads."""

import collections
import threading

import torch.distributed as dist


class MinimalStore(dist.Store):
    """Only what torch requires of a store. `traffic` counts its operations."""

    def __init__(self):
        super().__init__()
        self.values = {}
        self.changed = threading.Condition()
        self.traffic = collections.Counter()

    def set(self, key, value):
        with self.changed:
            self.traffic["set"] += 1
            self.values[key] = value.encode() if isinstance(value, str) else bytes(value)
            self.changed.notify_all()

    def get(self, key):
        self.wait([key])
        with self.changed:
            self.traffic["poll" if key.endswith("announcement") else "get"] += 1
            return self.values[key]

    def add(self, key, amount):
        with self.changed:
            self.traffic["add" if amount else "poll"] += 1
            total = int(self.values.get(key, 0)) + amount
            self.values[key] = b"%d" % total
            self.changed.notify_all()
            return total

    def wait(self, keys, timeout=None):
        with self.changed:
            assert self.changed.wait_for(lambda: all(key in self.values for key in keys), 30)


class FullStore(MinimalStore):
    def check(self, keys):
        return all(key in self.values for key in keys)

    def delete_key(self, key):
        return self.values.pop(key, None) is not None


class Client(dist.Store):
    """One rank's way to another store. `on_set` and `on_get` may change values on their way."""

    def __init__(self, store, on_set=None, on_get=None):
        super().__init__()
        self.store = store
        self.on_set = on_set or (lambda key, value: value)
        self.on_get = on_get or (lambda key, value: value)

    def set(self, key, value):
        self.store.set(key, self.on_set(key, value))

    def get(self, key):
        return self.on_get(key, self.store.get(key))

    def add(self, key, amount):
        return self.store.add(key, amount)

    def wait(self, keys, timeout=None):
        self.store.wait(keys)
