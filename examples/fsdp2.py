"""Fits a small model whose parameters FSDP2 shards across ranks, on CPUs.

torchrun --standalone --nproc-per-node 2 examples/fsdp2.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def main() -> None:
    dist.init_process_group("ucc_safe")
    rank, size = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1))
    mesh = init_device_mesh("cpu", (size,))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

    for step in range(1, 51):
        inputs = torch.randn(240, 16)[rank::size]  # This rank's share of the batch.
        loss = nn.functional.mse_loss(model(inputs), inputs.mean(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            dist.all_reduce(mean := loss.detach(), dist.ReduceOp.AVG)
            if rank == 0:
                print(f"step {step}: loss {mean.item():.6f}")

    dist.destroy_process_group()


if __name__ == "__main__":
    main()
