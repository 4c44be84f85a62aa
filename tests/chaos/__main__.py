import argparse
import gc
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"  # A pool of compute threads would not survive the forks.

from .driver import can_run, run_seeds


def main():
    parser = argparse.ArgumentParser(
        prog="python -m chaos",
        description="Runs seeds, then reruns alone each one that failed. Any failure counts: one "
        "that passes alone is a race or the machine's load, and its lag tells which.",
    )
    parser.add_argument("first", type=int)
    parser.add_argument("stop", type=int, nargs="?", help="one past the last seed")
    parser.add_argument("--jobs", type=int, default=6, help="seeds that run at once")
    parser.add_argument("--repeat", type=int, default=1, help="runs of each seed")
    parser.add_argument("--jitter", type=float, default=0, help="longest random stall, in seconds")
    parser.add_argument("--no-rerun", action="store_true")
    options = parser.parse_args()
    asked = range(options.first, options.stop or options.first + 1)
    seeds = [seed for seed in asked if can_run(seed)]
    if len(seeds) < len(asked):
        print(f"skipping {len(asked) - len(seeds)} partitions: they need root, ip and nft")
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    os.environ.setdefault("TORCH_NCCL_DUMP_ON_TIMEOUT", "0")
    gc.freeze()

    kinds, failed, cpu_seconds = Counter(), [], 0
    for result in run_seeds(seeds * options.repeat, folder, options.jobs, options.jitter):
        kinds[result.plan.fault.kind] += 1
        cpu_seconds += result.cpu_seconds
        if result.complaints:
            failed.append(result.plan.seed)
            print(f"FAILED {result}", flush=True)
        if kinds.total() % 25 == 0:
            print(f"{kinds.total()} ran, {len(failed)} failed, {cpu_seconds:.0f} s of CPU")
    print(f"{kinds.total()} ran {dict(kinds)}, {cpu_seconds:.0f} s of CPU; failed: {failed}")
    for result in run_seeds([] if options.no_rerun else sorted(set(failed)), folder, 1):
        print(f"FAILED ALONE {result}" if result.complaints else f"passed alone: {result.plan}")
    if not failed:
        folder.rmdir()
    return 1 if failed else 0


sys.exit(main())
