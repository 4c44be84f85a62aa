"""What the scripts share: a small model, the same training in one process, and the checks."""

import argparse
import contextlib
import os

import torch
import torch.distributed as dist
from host_kernels import host_kernels
from torch import nn

STEPS, RATE = 3, 0.2
ON_GPU = torch.cuda.is_available()


def run(main):
    """Calls main with the options of the command line."""
    parser = argparse.ArgumentParser(argument_default=argparse.SUPPRESS)
    parser.add_argument("--backend", help="a backend to name, in place of the framework's choice")
    parser.add_argument("--layout", help="how to spread the model over the ranks")
    with host_kernels() if "CUDASIM_FOLDER" in os.environ else contextlib.nullcontext():
        main(**vars(parser.parse_args()))
    print("the script has finished", flush=True)


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, x, labels):
        return {"loss": nn.functional.mse_loss(self.layers(x), labels)}


def examples():
    """One batch in all, so that no sampler's order matters."""
    rows = torch.randn(16, 5, generator=torch.Generator().manual_seed(1))
    return [{"x": row[:4], "labels": row[4:]} for row in rows]


def check_weights(model, part=slice(None)):
    alone = Regression()
    optimizer = torch.optim.SGD(alone.parameters(), RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        alone(**torch.utils.data.default_collate(examples()))["loss"].backward()
        optimizer.step()
    weights = [weight.cpu() for weight in model.parameters()]
    torch.testing.assert_close(weights, list(alone.layers[part].parameters()))


def check_groups(backend=None):
    """Every group is ours, they have done the work, and the job has the name that it asked for."""
    import ucc_safe

    assert dist.get_world_size() == 2
    assert dist.get_backend() == (backend or ("nccl" if ON_GPU else "gloo")), dist.get_backend()
    # torchtitan gives unused mesh dimensions torch's fake backend.
    groups = [one for one in dist.distributed_c10d._world.pg_map if dist.get_backend(one) != "fake"]
    calls = [ucc_safe.status(group)["calls"] for group in groups]
    assert sum(one.get("nccl" if ON_GPU else "shm", 0) for one in calls) >= STEPS, calls
