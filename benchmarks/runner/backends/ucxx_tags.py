"""Send and receive through ucxx's synchronous core, which is faster than its asyncio layer."""

import importlib
import os
import time

import torch
from torch import Tensor

from runner.backends.base import Backend, Call
from runner.cases import Case
from runner.world import World


class UcxxTags(Backend):
    def __init__(self, world: World) -> None:
        os.environ.setdefault("UCX_NET_DEVICES", "lo")
        # Else UCX warns on stdout about a variable that ucxx itself sets.
        os.environ.setdefault("UCX_WARN_UNUSED_ENV_VARS", "n")
        self._world = world
        self._core = core = importlib.import_module("ucxx._lib.libucxx")
        self._array = importlib.import_module("ucxx._lib.arr").Array
        self._context = core.UCXContext(feature_flags=(core.Feature.TAG,))
        self._worker = core.UCXWorker(self._context)
        addresses = world.gather(self._worker.address.tobytes().hex())
        following = bytes.fromhex(addresses[(world.rank + 1) % world.size])
        # Error handling would rule out UCX's shared memory.
        self._following = core.UCXEndpoint.create_from_worker_address(
            self._worker, core.UCXAddress.create_from_buffer(following), False
        )
        self._pass_token = self._bind_ring(torch.zeros(1), torch.zeros(1))

    def describe(self) -> str:
        ucxx = importlib.import_module("ucxx")
        return f"ucxx {ucxx.__version__} on UCX {'.'.join(map(str, ucxx.get_ucx_version()))}"

    def supports(self, case: Case) -> bool:
        return case.name == "sendrecv"

    def barrier(self) -> None:
        for _ in range(self._world.size - 1):
            self._pass_token()

    def bind(self, case: Case, source: Tensor, target: Tensor) -> Call:
        return self._bind_ring(source, target)

    def _bind_ring(self, source: Tensor, target: Tensor) -> Call:
        outgoing, incoming = (self._array(t.view(torch.uint8).numpy()) for t in (source, target))
        worker, following, tag = self._worker, self._following, self._core.UCXXTag(0)
        timeout = self._world.timeout.total_seconds()

        def exchange() -> None:
            deadline = time.monotonic() + timeout
            for request in (worker.tag_recv(incoming, tag), following.tag_send(outgoing, tag)):
                while not request.completed:
                    worker.progress()
                    if time.monotonic() > deadline:
                        raise TimeoutError(f"ucxx did not finish a transfer in {timeout:g} s")
                request.check_error()

        return exchange
