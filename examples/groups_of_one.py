"""Groups of one rank: a program that crashes torch's "ucc" backend in its out-of-band allgather.

TORCH_UCC_COLL_BACKEND=xccl torchrun --standalone --nproc-per-node 2 examples/groups_of_one.py
"""

import sys

import torch
import torch.distributed as dist

import ucc_safe


def main() -> None:
    dist.init_process_group("ucc_safe")
    rank = dist.get_rank()
    if dist.get_world_size() != 2:
        sys.exit("this example needs two ranks")

    tensor = torch.tensor([rank + 1.0])
    dist.all_reduce(tensor)
    if rank == 0:
        dist.send(tensor, dst=1)
    else:
        dist.recv(tensor, src=0)

    for members in ([0, 1], [0], [1]):
        group = dist.new_group(members)  # Every rank makes every group.
        if rank in members:
            total = tensor.clone()
            dist.all_reduce(total, group=group)
            engine = ucc_safe.status(group)["engines"]["cpu"][0]
            print(f"rank {rank}: group {members} sums to {total.item():g} on {engine}\n", end="")

    dist.destroy_process_group()


if __name__ == "__main__":
    main()
