"""Computes the simulated GPU's kernels on the CPU, so that a model's numbers mean something there.

Collectives still get device memory. Every kernel waits for its stream, which can hide a race.
"""

import contextlib
from unittest import mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

# These are about the device's memory, and the simulation runs them.
NATIVE = {"empty", "empty_like", "empty_strided", "new_empty", "record_stream", "resize_", "set_"}


@contextlib.contextmanager
def host_kernels():
    # Printing a tensor bypasses dispatch modes, and would take a size from a skipped kernel.
    no_values = mock.patch.object(torch.Tensor, "__repr__", lambda tensor: f"<{tensor.shape}>")
    with HostKernels(), sdpa_kernel(SDPBackend.MATH), no_values:
        yield


class HostKernels(TorchDispatchMode):
    supports_higher_order_operators = True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.name() == "run_dtensor_rng_op":  # The CPU's generator needs no offsets.
            op, args = args[2], args[3:]
        if torch._guards.active_fake_mode():  # DTensor is working out shapes.
            return op(*args, **kwargs)
        if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented  # A DTensor comes back with its local tensors.
        if op.namespace == "fsdp":  # These are Python functions that call other operators.
            with self:
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CUDA), *args, **kwargs)
        places = [getattr(leaf, "device", leaf) for leaf in tree_leaves((args, kwargs))]
        gpus = [one for one in places if isinstance(one, torch.device) and one.type == "cuda"]
        is_view = op.is_view or torch.Tag.inplace_view in op.tags
        if not gpus or op.namespace != "aten" or is_view or op._opname in NATIVE:
            return op(*args, **kwargs)

        host_args, host_kwargs = tree_map(to_host, (args, kwargs))
        try:
            result = op(*host_args, **host_kwargs)
        except NotImplementedError:  # The operator has a kernel only for GPUs.
            result = torch._decomp.decomposition_table[op](*host_args, **host_kwargs)
        originals = {}
        for mine, copy in zip(
            written(op, args, kwargs), written(op, host_args, host_kwargs), strict=True
        ):
            originals[id(copy)] = mine.copy_(copy)

        def to_device(value):
            if not isinstance(value, torch.Tensor):
                return value
            if id(value) in originals:
                return originals[id(value)]
            return value.to(kwargs.get("device") or gpus[0])

        return tree_map(to_device, result)


def to_host(value):
    if isinstance(value, torch.Tensor):
        return value.cpu()
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return None if isinstance(value, torch.Generator) else value


def written(op, args, kwargs):
    """The tensors that the operator changes in place."""
    formals = op._schema.arguments
    given = dict(zip((formal.name for formal in formals), args, strict=False)) | kwargs
    changed = [given.get(formal.name) for formal in formals if formal.is_write]
    return [leaf for leaf in tree_leaves(changed) if leaf is not None]
