"""Test data, and what one process makes of it without the backend."""

import functools

import numpy as np
import torch
import torch.distributed as dist

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
COMPLEX = [torch.complex64, torch.complex128]
INTEGERS = [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
REDUCIBLE = [*FLOATS, *COMPLEX, *INTEGERS, torch.bool]
MOVABLE = [*REDUCIBLE, torch.float8_e4m3fn, torch.float8_e5m2]

# torch 2.13 renamed these two, and warns of the old names.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

_FOLDS = {
    "PRODUCT": np.multiply,
    "MIN": np.minimum,
    "MAX": np.maximum,
    "BAND": np.bitwise_and,
    "BOR": np.bitwise_or,
    "BXOR": np.bitwise_xor,
}


def operators(dtype):
    if dtype.is_complex:
        return ["SUM", "AVG", "PREMUL_SUM"]
    if dtype.is_floating_point:
        return ["SUM", "AVG", "PREMUL_SUM", "PRODUCT", "MIN", "MAX"]
    return ["SUM", *_FOLDS] + ([] if dtype == torch.bool else ["AVG"])


def reduce_op(name, factor=1.0):
    if name == "PREMUL_SUM":
        return dist._make_nccl_premul_sum(factor)
    return getattr(dist.ReduceOp, name)


def sample(count, dtype=torch.float32, *seed):
    """The same values on every rank that gives the same seed. Integers span their whole range."""
    generator = np.random.default_rng([count, *seed])
    if count == 0:
        return torch.empty(0, dtype=dtype)
    if dtype.is_complex:
        return sample(2 * count, dtype.to_real(), *seed).view(dtype)
    if dtype in FLOATS:
        return torch.from_numpy(generator.random(count) * 8 - 4).to(dtype)
    end = 2 if dtype == torch.bool else 256
    return torch.from_numpy(generator.integers(0, end, count * dtype.itemsize, "u1")).view(dtype)


def reduced(tensors, op="SUM", factors=()):
    """The exact result: ranks are folded in order, and half types are rounded once."""
    dtype = tensors[0].dtype
    if dtype.is_complex:
        parts = [torch.view_as_real(tensor) for tensor in tensors]
        return torch.complex(*reduced(parts, op, factors).unbind(-1))
    arrays = [(t.float() if dtype in FLOATS[:2] else t).numpy() for t in tensors]
    if op == "AVG" and dtype in INTEGERS:
        total = sum(array.astype(object if dtype.itemsize == 8 else np.int64) for array in arrays)
        result = (np.sign(total) * (abs(total) // len(arrays))).astype(arrays[0].dtype)
        return torch.from_numpy(result)
    if op == "PREMUL_SUM":
        arrays = [array * array.dtype.type(f) for array, f in zip(arrays, factors, strict=True)]
    with np.errstate(all="ignore"):
        result = functools.reduce(_FOLDS.get(op, np.add), arrays)
    return torch.from_numpy(result / len(arrays) if op == "AVG" else result.copy()).to(dtype)


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.numel() > 0:
        ours, due = (
            torch.empty(t.numel(), dtype=t.dtype).copy_(t.detach().reshape(-1)).view(torch.uint8)
            for t in (actual, expected)
        )
        if not np.array_equal(ours.numpy(), due.numpy()):
            wrong = (ours != due).nonzero().flatten() // actual.itemsize
            raise AssertionError(f"{len(wrong)} bytes differ, first in element {int(wrong[0])}")
