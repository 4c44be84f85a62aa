"""Sums a CuPy array over all ranks, in place and with no copy.

torchrun --nproc-per-node 2 examples/cupy_allreduce.py
"""

import os

import cupy
import torch
import torch.distributed as dist
from torch.utils.dlpack import from_dlpack


def main() -> None:
    index = int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
    torch.cuda.set_device(index)
    cupy.cuda.Device(index).use()
    dist.init_process_group("ucc_safe")
    rank = dist.get_rank()

    array = cupy.arange(4, dtype=cupy.float32) * (rank + 1)
    # The tensor shares the array's memory, and torch's stream waits for CuPy's.
    tensor = from_dlpack(array)
    dist.all_reduce(tensor)
    # And back, so that CuPy's stream waits for the sum.
    array = cupy.from_dlpack(tensor)

    print(f"rank {rank}: {array.tolist()}\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
