"""The command line of the benchmarks of one collective, after nccl-tests."""

import argparse
import os
from pathlib import Path

from runner import progress
from runner.cases import COLLECTIVES, ITEM_SIZES, OPERATORS, Case
from runner.flags import MIB, Parser, at_least, format_size, parse_size, split_commas

DEFAULT_BACKENDS = {"cpu": ["ucc_safe", "gloo"], "cuda": ["ucc_safe", "ucc_safe:nccl", "nccl"]}
DEVICES_OF_PEERS = {
    "gloo": ("cpu", "cuda"),
    "nccl": ("cuda",),
    "raw_nccl": ("cuda",),
    "ucxx": ("cpu",),
}
UCC_SAFE_OPTIONS = ("shm", "ucc", "nccl", "gloo", "unchecked")
DTYPE_ALIASES = {"half": "float16", "float": "float32", "double": "float64"}


def main(collective: str) -> int:
    parser = _make_parser(collective)
    flags = parser.parse_args()
    _check_flags(parser, flags, collective)
    try:
        return _run(parser, flags, collective)
    except KeyboardInterrupt:
        progress.complain(f"{parser.prog}: interrupted")
        return 130


def _make_parser(collective: str) -> Parser:
    parser = Parser(
        description=f"Times {collective} and checks its results, with the flags and columns of "
        "nccl-tests. Starts its own ranks, or joins those of torchrun."
    )
    add = parser.add_argument
    add("-b", "--minbytes", type=parse_size, metavar="SIZE", help="first size (8)")
    add("-e", "--maxbytes", type=parse_size, metavar="SIZE", help="last size (128M)")
    add(
        "-f",
        "--stepfactor",
        type=at_least(2),
        default=4,
        metavar="N",
        help="factor between sizes (4)",
    )
    add(
        "-n",
        "--iters",
        type=at_least(1),
        metavar="N",
        help="timed calls (20, up to 400 for small sizes)",
    )
    add(
        "-w",
        "--warmup_iters",
        type=at_least(0),
        metavar="N",
        help="calls before those (a tenth as many)",
    )
    add("-c", "--check", type=at_least(0), default=1, metavar="N", help="checked calls (1)")
    add(
        "-o",
        "--op",
        choices=[*OPERATORS, "all"],
        default="sum",
        help="operator of a reduction (sum)",
    )
    dtypes = [*ITEM_SIZES, *DTYPE_ALIASES, "all"]
    add(
        "-d",
        "--datatype",
        choices=dtypes,
        default="float",
        metavar="TYPE",
        help=f"{', '.join(dtypes)} (float)",
    )
    add("-r", "--root", type=at_least(0), default=0, metavar="RANK", help="root of a broadcast (0)")
    add(
        "-T",
        "--timeout",
        type=at_least(1),
        default=120,
        metavar="SECONDS",
        help="longest wait for another rank (120)",
    )
    add("-J", "--json", type=Path, metavar="FILE", help="also write the results to this file")
    add("--ranks", type=at_least(1), metavar="N", help="ranks to start (2, or one for each GPU)")
    add("--device", choices=["cpu", "cuda"], help="where tensors are (cuda if there is a GPU)")
    add(
        "--backends",
        nargs="+",
        metavar="NAME",
        help="ucc_safe, gloo, nccl, raw_nccl (through CuPy) or, for sendrecv, ucxx. ucc_safe:shm, "
        ":ucc, :nccl and :gloo pick an engine; :unchecked turns fingerprints off "
        "(ucc_safe and gloo on CPU; ucc_safe, ucc_safe:nccl and nccl on CUDA)",
    )
    return parser


def _launched_ranks() -> int | None:
    """The number of ranks, if torchrun or the like started this process."""
    launched = {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
    return int(os.environ["WORLD_SIZE"]) if launched else None


def _check_flags(parser: Parser, flags: argparse.Namespace, collective: str) -> None:
    flags.minbytes = flags.minbytes or min(8, flags.maxbytes or 8)
    flags.maxbytes = flags.maxbytes or max(128 * MIB, flags.minbytes)
    if flags.minbytes > flags.maxbytes:
        first, last = format_size(flags.minbytes), format_size(flags.maxbytes)
        parser.error(f"the first size, {first}, is above the last, {last}")
    launched = _launched_ranks()
    if launched and flags.ranks not in (None, launched):
        parser.error(f"--ranks is {flags.ranks}, but the launcher started {launched}")
    flags.backends = split_commas(flags.backends or [])
    for name in flags.backends:
        library, *options = name.split(":")
        if library == "ucc_safe" and not set(options) <= set(UCC_SAFE_OPTIONS):
            parser.error(f"no backend {name!r}: ucc_safe takes :{', :'.join(UCC_SAFE_OPTIONS)}")
        if library != "ucc_safe" and name not in DEVICES_OF_PEERS:
            parser.error(
                f"no backend {name!r}: choose from ucc_safe, {', '.join(DEVICES_OF_PEERS)}"
            )
        if name == "ucxx" and collective != "sendrecv":
            parser.error("ucxx has no collectives: it runs only in sendrecv.py")
    if flags.json and (not launched or os.environ["RANK"] == "0"):
        existing = flags.json if flags.json.exists() else flags.json.parent
        if (
            flags.json.is_dir()
            or not flags.json.parent.is_dir()
            or not os.access(existing, os.W_OK)
        ):
            parser.error(f"cannot write {flags.json}")


def _fit_to_machine(parser: Parser, flags: argparse.Namespace, collective: str, gpus: int) -> None:
    """Fills in the defaults that depend on the machine, and refuses what it cannot run."""
    flags.device = flags.device or ("cuda" if gpus else "cpu")
    if flags.device == "cuda" and not gpus:
        parser.error("--device cuda needs a GPU, and torch sees none")
    flags.ranks = _launched_ranks() or flags.ranks or (gpus if flags.device == "cuda" else 2)
    flags.backends = flags.backends or DEFAULT_BACKENDS[flags.device]
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if _launched_ranks() else flags.ranks
    for name in flags.backends:
        needs_nccl = name.endswith("nccl")
        devices = DEVICES_OF_PEERS.get(name, ("cuda",) if needs_nccl else ("cpu", "cuda"))
        if flags.device not in devices:
            parser.error(f"{name} needs --device {devices[0]}")
        if needs_nccl and local_ranks > gpus:
            parser.error(f"{name} needs a GPU for each of {local_ranks} ranks; torch sees {gpus}")
    if flags.root >= flags.ranks:
        parser.error(f"the root, {flags.root}, is not one of {flags.ranks} ranks")
    if collective == "sendrecv" and flags.ranks < 2:
        parser.error("sendrecv needs two ranks or more")
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if flags.device == "cpu" and 2 * local_ranks * flags.maxbytes > memory:
        parser.error(f"two buffers of {format_size(flags.maxbytes)} a rank do not fit in memory")


def _cases(flags: argparse.Namespace, collective: str) -> list[Case]:
    sizes = [flags.minbytes]
    while sizes[-1] * flags.stepfactor <= flags.maxbytes:
        sizes.append(sizes[-1] * flags.stepfactor)
    dtypes = [*ITEM_SIZES] if flags.datatype == "all" else [flags.datatype]
    operators = OPERATORS if flags.op == "all" else [flags.op]
    cases = (
        Case.of_size(collective, flags.ranks, size, DTYPE_ALIASES.get(dtype, dtype), op, flags.root)
        for dtype in dtypes
        for op in (operators if COLLECTIVES[collective].reduces else ["sum"])
        for size in sizes
    )
    return list(dict.fromkeys(cases))


def _run(parser: Parser, flags: argparse.Namespace, collective: str) -> int:
    # Not at the top: importing torch takes seconds, which a bad flag should not cost.
    import torch

    from runner import backends, ranks
    from runner.sweep import Sweep

    _fit_to_machine(parser, flags, collective, torch.cuda.device_count())
    for name in flags.backends:
        if reason := backends.why_missing(name):
            parser.error(f"cannot run {name}: {reason}")
    cases = _cases(flags, collective)
    sweep = Sweep(cases, flags.backends, flags.iters, flags.warmup_iters, flags.check, flags.json)
    job = ranks.Job(sweep.run, flags.ranks, flags.device, flags.timeout)
    try:
        wrong = ranks.join(job) if _launched_ranks() else ranks.start(job)
    except ranks.RunError as error:
        progress.complain(f"{parser.prog}: {error}")
        return 1
    if wrong:
        progress.complain(f"{parser.prog}: wrong elements in the results: {wrong}")
    return 1 if wrong else 0
