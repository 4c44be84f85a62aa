"""Prints what a report needs to say about the machine, and fails if torch has no GPU."""

import ctypes
import os
import platform
import sys

import torch


def main() -> None:
    cores = len(os.sched_getaffinity(0))
    print(f"Linux {platform.release()} on {platform.machine()}, {cores} cores")
    print(f"Python {platform.python_version()}, torch {torch.__version__}")
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU")
    driver = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(driver))
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    print(f"NCCL {nccl}, driver for CUDA {driver.value // 1000}.{driver.value % 1000 // 10}")
    names = list(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))
    print(f"GPUs: {len(names)} ({', '.join(dict.fromkeys(names))})")
    if len(names) == 1:
        print("Ranks share this GPU and NCCL uses sockets, so only the host's times carry over.")


if __name__ == "__main__":
    main()
