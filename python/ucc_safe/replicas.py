"""Checks that the ranks hold the same model, by comparing digests."""

import hashlib
import json
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.profiler import record_function

from ucc_safe import _backend, _frames
from ucc_safe.errors import MismatchError
from ucc_safe.wording import name_ranks

_WORDS_AT_ONCE = 1 << 18
_TENSORS_SHOWN = 8

# For each name: which shard of the tensor this rank has, its type and shape, and its digest.
_Summary = dict[str, tuple[str, str, str]]


def assert_same(
    model: torch.nn.Module | Mapping[str, torch.Tensor],
    group: dist.ProcessGroup | None = None,
    *,
    buffers: bool = True,
) -> None:
    """Raises MismatchError on all ranks unless their parameters and buffers have the same bits.

    All ranks of the group must call it. Only digests are sent, and the group stays usable. A shard
    of a DTensor is compared among the ranks that hold that shard. `model` may also be a mapping
    from names to tensors. Pass `buffers=False` if ranks keep their own, such as batch statistics.
    """
    _backend.require(group)
    weights: dict[torch.device, torch.Tensor] = {}
    summary = {name: _summarize(tensor, weights) for name, tensor in _tensors(model, buffers)}
    own = json.dumps(summary, sort_keys=True).encode()
    if len(set(_all_gather(hashlib.sha256(own).digest(), group))) == 1:
        return
    ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
    texts = _all_gather(json.dumps(summary).encode(), group)
    differences = list(_differences(dict(zip(ranks, map(json.loads, texts), strict=True))))
    if not differences:
        return
    culprits = sorted({rank for _, odd in differences for rank in odd})
    lines = [f"the model differs on {name_ranks(culprits, len(culprits))}"]
    lines += [f"  {text}" for text, _ in differences[:_TENSORS_SHOWN]]
    if len(differences) > _TENSORS_SHOWN:
        lines.append(f"  and {len(differences) - _TENSORS_SHOWN} more tensors")
    raise MismatchError(_frames.printable("\n".join(lines)), culprits)


def _tensors(model: object, buffers: bool) -> list[tuple[str, torch.Tensor]]:
    if isinstance(model, torch.nn.Module):
        return [*model.named_parameters(), *(model.named_buffers() if buffers else ())]
    if isinstance(model, Mapping) and all(isinstance(x, torch.Tensor) for x in model.values()):
        return [(str(name), tensor) for name, tensor in model.items()]
    raise TypeError(f"assert_same takes a module or a mapping to tensors, not {type(model)}")


def _summarize(
    tensor: torch.Tensor, weights: dict[torch.device, torch.Tensor]
) -> tuple[str, str, str]:
    if torch.nn.parameter.is_lazy(tensor):
        return "", "uninitialized", ""
    split, shard, local = _shard_of(tensor.detach())
    kind = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}{split}"
    if local.is_meta:
        return shard, f"{kind} without data", ""
    if local.is_quantized:
        local = local.dequantize()
    parts = [local]
    if local.layout != torch.strided:
        local = local.to_sparse_coo().coalesce()
        parts = [local.indices(), local.values()]
    sums = [_checksums(part, weights) for part in parts]
    return shard, kind, hashlib.sha256(repr(sums).encode()).hexdigest()[:16]


def _shard_of(tensor: Any) -> tuple[str, str, torch.Tensor]:
    """Returns how the tensor is split, a label that this shard's replicas share, and its data."""
    module = sys.modules.get("torch.distributed.tensor")
    if module is None or not isinstance(tensor, module.DTensor):
        return "", "", tensor
    mesh = tensor.device_mesh
    dims = [dim for dim, placement in enumerate(tensor.placements) if not placement.is_replicate()]
    split = "".join(f" {tensor.placements[dim]!r} over {mesh.size(dim)}" for dim in dims)
    if (coordinate := mesh.get_coordinate()) is None:
        return split, "none", tensor.to_local()
    # A mesh may be a slice of a larger one, whose other slices hold replicas.
    return split, ",".join(str(coordinate[dim]) for dim in dims), tensor.to_local()


def _checksums(tensor: torch.Tensor, weights: dict[torch.device, torch.Tensor]) -> list[int]:
    """Sums the words, each times its own odd number, on the tensor's device.

    A change to one word always changes the sum, and one to several almost always does.
    """
    if tensor.device not in weights:
        random = torch.Generator("cpu").manual_seed(0)
        numbers = torch.randint(2**62, (_WORDS_AT_ONCE,), generator=random, device="cpu")
        weights[tensor.device] = (2 * numbers + 1).to(tensor.device)
    if tensor.numel() == 0:
        return []
    flat = tensor.resolve_conj().resolve_neg().contiguous().view(-1)
    flat = flat.as_strided(flat.shape, (1,))  # A single element may have any stride.
    words = flat.view({1: torch.uint8, 2: torch.int16}.get(flat.element_size(), torch.int32))
    sums = [
        (part * weights[tensor.device][: len(part)]).sum() for part in words.split(_WORDS_AT_ONCE)
    ]
    return torch.stack(sums).tolist()


def _all_gather(data: bytes, group: dist.ProcessGroup | None) -> list[bytes]:
    """Unlike all_gather_object, this unpickles nothing."""
    sizes = torch.zeros(dist.get_world_size(group), 1, dtype=torch.int64, device="cpu")
    with record_function("ucc_safe.internal.assert_same"):
        dist.all_gather(list(sizes), torch.tensor([len(data)], device="cpu"), group)
        parts = [bytearray(size) for (size,) in sizes.tolist()]
        outputs = [torch.frombuffer(part, dtype=torch.uint8) for part in parts]
        dist.all_gather(outputs, torch.frombuffer(bytearray(data), dtype=torch.uint8), group)
    return [bytes(part) for part in parts]


def _differences(summaries: dict[int, _Summary]) -> Iterator[tuple[str, list[int]]]:
    """Yields a line for each tensor that differs, with the ranks at fault."""
    for name in dict.fromkeys(name for summary in summaries.values() for name in summary):
        kinds = {rank: one[name][1] if name in one else "absent" for rank, one in summaries.items()}
        if odd := _outliers(kinds):
            found = ", ".join(sorted({kinds[rank] for rank in odd}))
            usual = next((kind for rank, kind in kinds.items() if rank not in odd), None)
            elsewhere = f", and {usual} elsewhere" if usual else ""
            yield f"{name} is {found} on {name_ranks(odd)}{elsewhere}", odd
            continue
        shards: dict[str, dict[int, str]] = {}
        for rank, summary in summaries.items():
            shard, _, digest = summary[name]
            shards.setdefault(shard, {})[rank] = digest
        if odd := [rank for digests in shards.values() for rank in _outliers(digests)]:
            yield f"{name} has other values on {name_ranks(odd)}", odd


def _outliers(values: dict[int, str]) -> list[int]:
    """Returns the ranks outside the largest set that agrees, or all in a tie."""
    (usual, count), *runners_up = Counter(values.values()).most_common()
    if runners_up and runners_up[0][1] == count:
        return list(values)
    return [rank for rank, value in values.items() if value != usual]
