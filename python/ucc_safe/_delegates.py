"""Builds torch's own backends for the engines that delegate to them."""

import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist

# Deadlines are ours. One of the delegate's own would close connections or end the process.
_NEVER = timedelta(days=3650)


def make_gloo(store: dist.Store, rank: int, size: int, address: str) -> object:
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
