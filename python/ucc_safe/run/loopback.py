"""Keeps the stores of a job on one host off the network. torch would listen on all addresses."""

import argparse
import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch._C._distributed_c10d import TCPStore

from ucc_safe.launchers.listener import listen_for_store
from ucc_safe.launchers.location import LOOPBACK

_USERS = [
    "torch.distributed",
    "torch.distributed.elastic.rendezvous.c10d_rendezvous_backend",
    "torch.distributed.elastic.rendezvous.static_tcp_rendezvous",
]


class _LoopbackStore(TCPStore):
    def __init__(
        self,
        host_name: str,
        port: int,
        world_size: int | None = None,
        is_master: bool = False,
        *args: Any,
        **options: Any,
    ) -> None:
        if is_master:
            port, options["master_listen_fd"] = listen_for_store(LOOPBACK, port)
        super().__init__(LOOPBACK, port, world_size, is_master, *args, **options)


@contextlib.contextmanager
def stores_on_loopback(arguments: argparse.Namespace) -> Iterator[None]:
    """Applies to one node whose flags name no other address."""
    endpoint = arguments.rdzv_endpoint or arguments.master_addr
    hosts = {
        "" if arguments.standalone else endpoint.rpartition(":")[0] or endpoint,
        arguments.local_addr or "",
    }
    with contextlib.ExitStack() as patches:
        if arguments.nnodes in ("1", "1:1") and hosts <= {"", "localhost", LOOPBACK}:
            arguments.local_addr = LOOPBACK
            for module in _USERS:
                patches.enter_context(mock.patch(f"{module}.TCPStore", _LoopbackStore))
        yield
