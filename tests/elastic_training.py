"""A small training job whose weights do not depend on the number of ranks."""

import torch
import torch._dynamo  # DDP and optimizers import it, which would take seconds on every rank.
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ucc_safe import elastic

BATCH = 12


def make_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(
        torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 6)
    ).double()


def make_optimizer(model):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.9)


def make_state():
    optimizer, scheduler = make_optimizer(model := make_model())
    return elastic.State(model=model, optimizer=optimizer, scheduler=scheduler, step=0)


def learn(model, state, rank, size):
    generator = torch.Generator().manual_seed(state.step)
    inputs = torch.randn(BATCH, 6, generator=generator, dtype=torch.float64)[rank::size]
    ((model(inputs) - inputs.sin()).square().sum() * size / BATCH).backward()
    state.optimizer.step()
    state.optimizer.zero_grad()  # Afterwards, so that a failed step's gradients would show.
    state.scheduler.step()
    state.step += 1


def train(state, is_done):
    """`is_done` is asked before each step, and must say the same on all ranks."""
    model = DistributedDataParallel(state.model)
    while not is_done(state):
        learn(model, state, dist.get_rank(), dist.get_world_size())
        state.commit()


def check_weights(weights, steps):
    alone = make_state()
    while alone.step < steps:
        learn(alone.model, alone, 0, 1)
    torch.testing.assert_close(weights, alone.model.state_dict(), rtol=0, atol=1e-9)
