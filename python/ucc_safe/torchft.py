"""A process group for torchft, which must be installed."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store
from torchft.process_group import ProcessGroupWrapper

from ucc_safe import _backend, _compat, _native
from ucc_safe.errors import Error


class ProcessGroupUCCSafe(ProcessGroupWrapper):  # type: ignore[misc]
    """Goes where torchft's ProcessGroupGloo or ProcessGroupNCCL would. Each quorum is a new job."""

    def __init__(self, timeout: timedelta = timedelta(seconds=60)) -> None:
        super().__init__(timeout)
        _native.load().keep_gpu_from_now_on()

    def getBackendName(self) -> str:
        return "torchft-ucc_safe"

    def errored(self) -> Exception | None:
        backend = self._cpu_backend()
        message = backend and _native.load().status(backend)["error"]
        return Error(message) if message else None

    def set_timeout(self, timeout: timedelta) -> None:
        super().set_timeout(timeout)
        if backend := self._cpu_backend():
            backend._set_default_timeout(timeout)

    def _cpu_backend(self) -> Any:
        group = self._pg  # Another thread may abort it.
        return group and group._get_backend(torch.device("cpu"))

    def _create_pg(self, store: Store, rank: int, world_size: int) -> dist.ProcessGroup:
        backend = _backend.create_standalone(store, "torchft", rank, world_size, self._timeout)
        group = dist.ProcessGroup(store, rank, world_size)
        group._set_default_backend(group.BackendType.CUSTOM)
        for device_type in _compat.DEVICE_TYPES:
            group._register_backend(torch.device(device_type), group.BackendType.CUSTOM, backend)
        return group
