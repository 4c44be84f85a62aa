"""DDP training that loses a rank, goes on without it, and takes in its replacement.

    ucc-safe run --nproc-per-node 4 --max-replacements 1 examples/survive_a_lost_rank.py

It ends with the weights that one process computes from the same batches.
"""

import os
import signal
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ucc_safe
import ucc_safe.elastic

STEPS = 100
BATCH = 48


def make_state() -> ucc_safe.elastic.State:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    return ucc_safe.elastic.State(model=model, optimizer=optimizer, step=0)


def share_of_loss(model: nn.Module, step: int, rank: int, size: int) -> torch.Tensor:
    """A step's batch does not depend on the number of ranks; only their shares of it do."""
    inputs = torch.randn(BATCH, 8, generator=torch.Generator().manual_seed(step))[rank::size]
    targets = inputs.sin().sum(dim=1, keepdim=True)
    # DDP averages over the ranks, whose shares may differ in size.
    return nn.functional.mse_loss(model(inputs), targets, reduction="sum") * size / BATCH


@ucc_safe.elastic.run
def train(state: ucc_safe.elastic.State) -> None:
    """Called again whenever the ranks change, so it makes all that depends on them."""
    rank, size, first_step = dist.get_rank(), dist.get_world_size(), state.step
    model = DistributedDataParallel(state.model)
    if rank == 0:
        print(f"step {state.step}: training on {size} ranks", flush=True)
    while state.step < STEPS:
        if (rank, first_step, state.step) == (0, 0, 7):
            os.kill(os.getpid(), signal.SIGKILL)
        state.optimizer.zero_grad()
        share_of_loss(model, state.step, rank, size).backward()
        state.optimizer.step()
        time.sleep(0.15)  # As a larger model would take.
        state.step += 1
        state.commit()


def main() -> None:
    state = make_state()  # Before init(), since the job waits for a replacement once it has joined.
    ucc_safe.init()
    train(state)
    if dist.get_rank() == 0:
        print(f"step {state.step}: loss {share_of_loss(state.model, STEPS, 0, 1).item():.5f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
