"""Snapshots: copies of the training state in host memory."""

import copy
import io
import pickle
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
            name = next(one for one in values if id(tensor) in map(id, _tensors(values[one])))
            raise TypeError(
                f"state.{name} has shards, which a rank takes with it: give each sharded module, "
                "optimizer or DTensor to the load() of an elastic.ShardedState, as its own item"
            )
        buffer = next(buffers, None)
        if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
            buffer = _allocate(tensor)
        return buffer.copy_(tensor.detach())

    return _deep_copy(values, copy_to_host)


def put_back(tensor: torch.Tensor, saved: torch.Tensor) -> None:
    """Restores `tensor` in place, and so its views too."""
    if (tensor.shape, tensor.dtype, tensor.layout) != (saved.shape, saved.dtype, torch.strided):
        tensor.data = saved.to(tensor.device, copy=True)
    elif not _is_unchanged(tensor, saved):  # It may be read-only, as a mapped data set is.
        with torch.inference_mode(tensor.is_inference()):
            tensor.detach().copy_(saved)
    tensor.grad = None


def check(values: Values, accepted: set[object]) -> None:
    """Raises for an item of a snapshot that could not be loaded.

    Loading is slow, so it is tried only for types that are not yet in `accepted`, which gains them.
    """
    for name, value in values.items():
        try:
            (finder := _TypeFinder()).dump(value)
            if not finder.found <= accepted:
                torch.load(io.BytesIO(_outline({name: value})), weights_only=True)
                accepted |= finder.found
        except (pickle.PickleError, AttributeError, TypeError) as error:
            raise pickle.UnpicklingError(f"state.{name} could not be restored: {error}") from None


class _TypeFinder(pickle.Pickler):
    """Finds the classes and functions that a pickle needs, at the speed of C for plain values."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO(), torch.serialization.DEFAULT_PROTOCOL)
        self.found: set[object] = set()

    def reducer_override(self, value: object) -> Any:
        self.found.add(value if hasattr(value, "__qualname__") else type(value))
        return (tuple, ()) if isinstance(value, torch.Tensor) else NotImplemented


def broadcast(own: Values, source: int) -> Values:
    """Returns the source's snapshot. `own` is left as it is, in case a call fails."""
    is_source = dist.get_rank() == source
    sent = _outline(own) if is_source else b""
    length = torch.tensor(len(sent), device="cpu")
    dist.broadcast(length, source)
    data = broadcast_bytes(sent, int(length), source)
    outline = torch.load(io.BytesIO(data), weights_only=True)  # The source checks it too.
    result = own if is_source else _deep_copy(outline, _allocate)
    for tensor in _tensors(result):
        dist.broadcast(_bytes(tensor), source)
    return result


def _outline(values: Values) -> bytes:
    """Serializes all but the data of the dense tensors."""
    torch.save(_deep_copy(values, lambda tensor: tensor.to("meta")), file := io.BytesIO())
    return file.getvalue()


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.uint8)


def _is_unchanged(tensor: torch.Tensor, saved: torch.Tensor) -> bool:
    if type(saved) is not torch.Tensor or saved.is_quantized:
        return False
    return torch.equal(_bytes(_allocate(tensor).copy_(tensor.detach())), _bytes(saved))


def _allocate(like: torch.Tensor) -> torch.Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=like.is_cuda)


def _tensors(values: object) -> list[torch.Tensor]:
    """The dense tensors in dicts, lists and tuples, each once. Others are copied as objects."""
    found = {id(leaf): leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)}
    return [one for one in found.values() if one.layout == torch.strided and not one.is_quantized]


def _deep_copy(values: Values, convert: Callable[[torch.Tensor], torch.Tensor]) -> Values:
    return copy.deepcopy(values, {id(tensor): convert(tensor) for tensor in _tensors(values)})
