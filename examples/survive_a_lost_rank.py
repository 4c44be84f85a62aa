"""DDP training that loses a rank, and carries on in the same processes.

    python examples/survive_a_lost_rank.py --ranks 4 --lose 0 --at-step 7

It starts its ranks itself, because torchrun ends all ranks as soon as one dies.
"""

import argparse
import multiprocessing
import os
import signal
import sys
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ucc_safe

STEPS = 20
BATCH = 48
LEARNING_RATE = 0.05


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))


def batch_of(step: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The whole job's batch, which must not depend on the number of ranks."""
    inputs = torch.randn(BATCH, 8, generator=torch.Generator().manual_seed(step))
    return inputs, inputs.sin().sum(dim=1, keepdim=True)


def share_of_loss(model: nn.Module, step: int) -> torch.Tensor:
    rank, size = dist.get_rank(), dist.get_world_size()
    inputs, targets = (whole[rank::size] for whole in batch_of(step))
    # DDP averages over the ranks, whose shares may differ in size.
    return nn.functional.mse_loss(model(inputs), targets, reduction="sum") * size / BATCH


def catch_up(model: nn.Module, step: int) -> int:
    """Some survivors may have finished the step that failed for others, so all copy the furthest.

    An optimizer with state would need that copied too.
    """
    steps = [torch.tensor(0) for _ in range(dist.get_world_size())]
    dist.all_gather(steps, torch.tensor(step))
    furthest = int(torch.stack(steps).argmax())
    copies = [parameter.detach().clone() for parameter in model.parameters()]
    for copy in copies:
        dist.broadcast(copy, furthest)
    # Only now, so that another loss cannot leave a mixture of two steps.
    for parameter, copy in zip(model.parameters(), copies, strict=True):
        parameter.detach().copy_(copy)
    return int(steps[furthest])


def train(fatal_step: int | None) -> nn.Module:
    model, step = make_model(), 0
    wrapper: nn.Module | None
    optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)
    while True:
        try:
            step = catch_up(model, step)
            wrapper = DistributedDataParallel(model, init_sync=False)
            while step < STEPS:
                if step == fatal_step:
                    os.kill(os.getpid(), signal.SIGKILL)
                optimizer.zero_grad()
                share_of_loss(wrapper, step).backward()
                optimizer.step()
                step += 1
            dist.barrier()  # Nobody leaves while another may still have to catch up.
            return model
        except RuntimeError as error:
            # backward() turns every error into a plain RuntimeError, so ask the group.
            if not isinstance(error, ucc_safe.PeerError) and not ucc_safe.status()["error"]:
                raise
        wrapper = None  # Its hooks on the parameters must go before the next one adds its own.
        survivors = ucc_safe.shrink()
        if dist.get_rank() == 0:
            print(f"step {step}: going on with former ranks {survivors}", flush=True)


def run_rank(rank: int, options: argparse.Namespace, folder: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group(
        "ucc_safe", init_method=f"file://{folder}/store", rank=rank, world_size=options.ranks
    )
    model = train(options.at_step if rank == options.lose else None)
    if dist.get_rank() == 0:
        print(f"finished {STEPS} steps on {dist.get_world_size()} ranks", flush=True)
        if options.save:
            torch.save(model.state_dict(), options.save)
    dist.destroy_process_group()


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--lose", type=int, default=0, help="the rank that is killed")
    parser.add_argument("--at-step", type=int, default=7)
    parser.add_argument("--save", metavar="FILE", help="where the weights go")
    options = parser.parse_args(arguments)
    if options.ranks < 2 or not 0 <= options.lose < options.ranks:
        parser.error("--ranks must be 2 or more, and --lose one of them")
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            multiprocessing.get_context("fork").Process(target=run_rank, args=(r, options, folder))
            for r in range(options.ranks)
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
    return int(any(one.exitcode for rank, one in enumerate(processes) if rank != options.lose))


if __name__ == "__main__":
    sys.exit(main())
