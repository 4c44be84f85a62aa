"""The flags that say where ranks run, and running them there. Imports torch only when it must."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from runner import progress
from runner.flags import Parser, at_least, format_size

if TYPE_CHECKING:
    from runner.world import World

MOST_OWN_RANKS = 256
# Stands for no limit. poll() takes at most 2**31 milliseconds.
LONGEST_TIMEOUT = 1_000_000
DEVICES_OF_PEERS = {
    "gloo": ("cpu", "cuda"),
    "nccl": ("cuda",),
    "raw_nccl": ("cuda",),
    "ucxx": ("cpu",),
}


def add_flags(parser: Parser) -> None:
    add = parser.add_argument
    add(
        "-T",
        "--timeout",
        type=lambda text: min(at_least(0)(text) or LONGEST_TIMEOUT, LONGEST_TIMEOUT),
        default=120,
        metavar="SECONDS",
        help="longest wait for another rank, or 0 for no limit (120)",
    )
    add("-J", "--json", "--output_file", type=Path, metavar="FILE", help="also write JSON there")
    add("--ranks", type=at_least(1), metavar="N", help="ranks to start (2, or one for each GPU)")
    add("--device", choices=["cpu", "cuda"], help="where tensors are (cuda if there is a GPU)")


def by_launcher() -> bool:
    """Whether torchrun or the like started this process."""
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()


def check_flags(parser: Parser, flags: argparse.Namespace) -> None:
    if by_launcher():
        rank, size = _variable(parser, "RANK"), _variable(parser, "WORLD_SIZE")
        if rank >= size:
            parser.error(f"RANK is {rank}, but WORLD_SIZE is {size}")
        if flags.ranks not in (None, size):
            parser.error(f"--ranks is {flags.ranks}, but the launcher started {size}")
        flags.ranks = size
    elif max(_variable(parser, name) for name in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")) > 1:
        parser.error(
            "ranks do not meet through MPI: use torchrun, or set RANK, WORLD_SIZE, "
            "MASTER_ADDR and MASTER_PORT"
        )
    elif (flags.ranks or 0) > MOST_OWN_RANKS:
        parser.error(f"{flags.ranks} ranks are too many for one host: at most {MOST_OWN_RANKS}")
    if flags.json and (not by_launcher() or _variable(parser, "RANK") == 0):
        path, folder = flags.json, flags.json.parent
        writable = os.access(path if os.path.exists(path) else folder, os.W_OK)
        if os.path.isdir(path) or not os.path.isdir(folder) or not writable:
            parser.error(f"cannot write {path}")


def choose_device(parser: Parser, flags: argparse.Namespace) -> None:
    """Fills in the defaults that depend on the machine."""
    import torch

    gpus = torch.cuda.device_count()
    flags.device = flags.device or ("cuda" if gpus else "cpu")
    if flags.device == "cuda" and not gpus:
        parser.error("--device cuda needs a GPU, and torch sees none")
    flags.ranks = flags.ranks or (gpus if flags.device == "cuda" else 2)


def check_machine(parser: Parser, flags: argparse.Namespace, names: list[str], size: int) -> None:
    """Refuses backends that cannot run here, and buffers of `size` bytes that do not fit."""
    import torch

    from runner import backends

    gpus = torch.cuda.device_count()
    local_ranks = _variable(parser, "LOCAL_WORLD_SIZE", 1) if by_launcher() else flags.ranks
    may_share = not by_launcher() or {"NCCL_HOSTID", "NCCL_MULTI_RANK_GPU_ENABLE"} & {*os.environ}
    for name in names:
        needs_nccl = "nccl" in name
        devices = DEVICES_OF_PEERS.get(name, ("cuda",) if needs_nccl else ("cpu", "cuda"))
        if flags.device not in devices:
            parser.error(f"{name} needs --device {devices[0]}")
        if needs_nccl and local_ranks > gpus and not may_share:
            parser.error(
                f"{name} needs a GPU for each of {local_ranks} ranks, or its own NCCL_HOSTID "
                f"for each; torch sees {gpus}"
            )
        if reason := backends.why_missing(name):
            parser.error(f"cannot run {name}: {reason}")
    if flags.device == "cuda":
        gpu = torch.cuda.get_device_properties(_variable(parser, "LOCAL_RANK") % gpus)
        memory, tenants = gpu.total_memory, -(-local_ranks // gpus)
    else:
        memory, tenants = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), local_ranks
    if 2 * tenants * size > memory:
        parser.error(f"two buffers of {format_size(size)} a rank do not fit in memory")


def run(parser: Parser, flags: argparse.Namespace, task: "Callable[[World], int]") -> int:
    """Runs a task that counts wrong elements, and returns the exit status."""
    from runner import ranks

    job = ranks.Job(task, flags.ranks, flags.device, flags.timeout)
    try:
        wrong = ranks.join(job) if by_launcher() else ranks.start(job)
    except (ranks.RunError, OSError) as error:
        progress.complain(f"{parser.prog}: {error}")
        return 1
    if wrong:
        progress.complain(f"{parser.prog}: wrong elements in the results: {wrong}")
    return 1 if wrong else 0


def _variable(parser: Parser, name: str, default: int = 0) -> int:
    try:
        return at_least(0)(os.environ.get(name, str(default)))
    except argparse.ArgumentTypeError as error:
        parser.error(f"{name}: {error}")
