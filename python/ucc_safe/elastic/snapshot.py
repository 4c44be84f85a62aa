"""Snapshots: copies of the training state in host memory."""

import copy
import io
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from ucc_safe.growth import broadcast_bytes

Values = dict[str, Any]


def take(values: Values, spare: Values | None = None) -> Values:
    """Copies `values`. It overwrites `spare`, since fresh memory is much slower to fill."""
    buffers = iter(_tensors(spare))

    def copy_to_host(tensor: torch.Tensor) -> torch.Tensor:
        if type(tensor).__name__ in ("DTensor", "ShardedTensor"):  # Slow to import.
            raise TypeError("a rank takes its shards with it: use elastic.ShardedState")
        buffer = next(buffers, None)
        if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
            buffer = _allocate(tensor)
        return buffer.copy_(tensor.detach())

    return _deep_copy(values, copy_to_host)


def broadcast(own: Values, source: int) -> Values:
    """Returns the source's snapshot. `own` is left as it is, in case a call fails."""
    file = io.BytesIO()
    if is_source := dist.get_rank() == source:
        torch.save(_deep_copy(own, lambda tensor: tensor.to("meta")), file)
    length = torch.tensor(file.tell(), device="cpu")
    dist.broadcast(length, source)
    data = broadcast_bytes(file.getvalue(), int(length), source)
    outline = torch.load(io.BytesIO(data), weights_only=True)  # The source checks it too.
    result = own if is_source else _deep_copy(outline, _allocate)
    for tensor in _tensors(result):
        dist.broadcast(tensor.view(-1).view(torch.uint8), source)
    return result


def _allocate(like: torch.Tensor) -> torch.Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=like.is_cuda)


def _tensors(values: object) -> list[torch.Tensor]:
    """The dense tensors in dicts, lists and tuples, each once. Others are copied as objects."""
    found = {id(leaf): leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)}
    return [one for one in found.values() if one.layout == torch.strided and not one.is_quantized]


def _deep_copy(values: Values, convert: Callable[[torch.Tensor], torch.Tensor]) -> Values:
    return copy.deepcopy(values, {id(tensor): convert(tensor) for tensor in _tensors(values)})
