"""The command line of the benchmarks of one collective, after nccl-tests."""

import argparse
from functools import partial

from runner import launch, nccl_flags, progress
from runner.cases import COLLECTIVES, ITEM_SIZES, OPERATORS, Case
from runner.flags import MIB, Parser, at_least, format_size, parse_size, split_commas

DEFAULT_BACKENDS = {"cpu": ["ucc_safe", "gloo"], "cuda": ["ucc_safe", "nccl"]}
UCC_SAFE_OPTIONS = ("shm", "ucc", "nccl", "gloo", "unchecked")
DTYPE_ALIASES = {"half": "float16", "float": "float32", "double": "float64"}
# What nccl-tests has and not every backend takes, with the nearest thing that all do.
SUBSTITUTES = {
    "mulsum": "sum",
    "uint32": "int32",
    "uint64": "int64",
    "f8e4m3": "uint8",
    "f8e5m2": "uint8",
}
MOST_ROWS = 100_000
MOST_CALLS = 10**9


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
    size = partial(add, type=parse_size, metavar="SIZE")
    whole = partial(add, type=at_least(0), metavar="N")
    positive = partial(add, type=at_least(1), metavar="N")
    mode = partial(add, type=int, choices=range(4))
    size("-b", "--minbytes", help="first size (8)")
    size("-e", "--maxbytes", help="last size (128M)")
    whole("-f", "--stepfactor", help="factor between sizes, or 1 to add -i (4, or 1 with -i)")
    size("-i", "--stepbytes", help="step between sizes (1M)")
    positive("-n", "--iters", help="timed calls (20, up to 400 for small sizes)")
    whole("-w", "--warmup_iters", help="calls before those (a tenth as many)")
    whole("-c", "--check", default=1, help="checked calls (1)")
    whole("-N", "--run_cycles", default=1, help="times to run the sizes (1)")
    mode("-a", "--average", default=1, help="rank 0's time, the mean, the least or the most (1)")
    mode(
        "-z",
        "--blocking",
        default=0,
        help="after each call: nothing, wait and barrier, wait, or wait and untimed barrier (0)",
    )
    add(
        "-o",
        "--op",
        type=_supported,
        choices=[*OPERATORS, "all"],
        default="sum",
        help="operator of a reduction (sum)",
    )
    dtypes = [*ITEM_SIZES, *DTYPE_ALIASES, "all"]
    add(
        "-d",
        "--datatype",
        type=_supported,
        choices=dtypes,
        default="float",
        metavar="TYPE",
        help=f"{', '.join(dtypes)} (float)",
    )
    add(
        "-r",
        "--root",
        type=lambda text: None if text in ("all", "-1") else at_least(0)(text),
        default=0,
        metavar="RANK",
        help="root of a broadcast, or all (0)",
    )
    positive("-g", "--ngpus", default=1, help="above 1, starts so many ranks, times --ranks (1)")
    positive("-t", "--nthreads", default=1, help="multiplies -g: each rank is a process (1)")
    launch.add_flags(parser)
    add(
        "--backends",
        nargs="+",
        metavar="NAME",
        help="ucc_safe, gloo, nccl, raw_nccl (through CuPy) or, for sendrecv, ucxx. ucc_safe:shm, "
        ":ucc, :nccl and :gloo pick an engine; :unchecked turns fingerprints off "
        "(ucc_safe, and gloo on CPU or nccl on CUDA)",
    )
    nccl_flags.add_to(parser)
    return parser


def _supported(name: str) -> str:
    if name in SUBSTITUTES:
        raise argparse.ArgumentTypeError(f"not every backend has {name}: use {SUBSTITUTES[name]}")
    return name


def _check_flags(parser: Parser, flags: argparse.Namespace, collective: str) -> None:
    if flags.run_cycles == 0:
        parser.error("-N 0 would never end, so no backend but the first would run: give a count")
    if (each := flags.ngpus * flags.nthreads) > 1:
        if launch.by_launcher():
            parser.error("a process is one rank, so -g and -t must be 1: launch more processes")
        flags.ranks = (flags.ranks or 1) * each
    launch.check_flags(parser, flags)
    flags.sizes = _sizes(parser, flags)
    flags.backends = split_commas(flags.backends or [])
    for name in flags.backends:
        library, *options = name.split(":")
        if library == "ucc_safe" and not set(options) <= set(UCC_SAFE_OPTIONS):
            parser.error(f"no backend {name!r}: ucc_safe takes :{', :'.join(UCC_SAFE_OPTIONS)}")
        if library != "ucc_safe" and name not in launch.DEVICES_OF_PEERS:
            peers = ", ".join(launch.DEVICES_OF_PEERS)
            parser.error(f"no backend {name!r}: choose from ucc_safe, {peers}")
        if name == "ucxx" and collective != "sendrecv":
            parser.error("ucxx has no collectives: it runs only in sendrecv.py")


def _sizes(parser: Parser, flags: argparse.Namespace) -> list[int]:
    first, last, factor, step = flags.minbytes, flags.maxbytes, flags.stepfactor, flags.stepbytes
    if first is None:
        first = 8 if last is None else min(8, last)
    if last is None:
        last = max(128 * MIB, first)
    if first > last:
        parser.error(
            f"the first size, {format_size(first)}, is above the last, {format_size(last)}"
        )
    if factor is None:
        factor = 4 if step is None else 1
    if factor > 1:
        sizes = [first]
        while (following := max(1, sizes[-1] * factor)) <= last:
            sizes.append(following)
        return sizes
    if step == 0:
        parser.error("-i 0 never leaves the first size")
    steps = range(first, last + 1, step or MIB)
    if len(steps) > MOST_ROWS:
        parser.error(f"{len(steps):,} sizes are more than {MOST_ROWS:,}: raise -i, or use -f 2")
    return [*steps]


def _cases(parser: Parser, flags: argparse.Namespace, name: str) -> list[Case]:
    collective = COLLECTIVES[name]
    if name == "sendrecv" and flags.ranks < 2:
        parser.error("sendrecv needs two ranks or more")
    root = flags.root if collective.rooted else 0
    if root is not None and root >= flags.ranks:
        parser.error(f"the root, {root}, is not one of {flags.ranks} ranks")
    roots = range(flags.ranks) if root is None else [root]
    dtypes = [*ITEM_SIZES] if flags.datatype == "all" else [flags.datatype]
    operator = flags.op if collective.reduces else "sum"
    operators = OPERATORS if operator == "all" else [operator]
    rows = len(dtypes) * len(operators) * len(roots) * flags.run_cycles * len(flags.sizes)
    if rows > MOST_ROWS:
        parser.error(f"this sweep has {rows:,} rows, more than {MOST_ROWS:,}")
    if rows * ((flags.iters or 0) + (flags.warmup_iters or 0) + flags.check) > MOST_CALLS:
        parser.error(f"this sweep has more than {MOST_CALLS:,} calls: lower -n, -w or -c")
    return [
        Case.as_nccl_tests(name, flags.ranks, size, DTYPE_ALIASES.get(dtype, dtype), op, root)
        for dtype in dtypes
        for op in operators
        for root in roots
        for size in flags.sizes * flags.run_cycles
    ]


def _run(parser: Parser, flags: argparse.Namespace, collective: str) -> int:
    launch.choose_device(parser, flags)
    names = flags.backends or DEFAULT_BACKENDS[flags.device]
    cases = _cases(parser, flags, collective)
    launch.check_machine(parser, flags, names, flags.sizes[-1])

    # Not at the top: importing torch takes seconds, which a bad flag should not cost.
    from runner.sweep import Sweep

    sweep = Sweep(
        cases,
        names,
        calls=flags.iters,
        warmup=flags.warmup_iters,
        checks=flags.check,
        average=flags.average,
        blocking=flags.blocking,
        json=flags.json,
    )
    return launch.run(parser, flags, sweep.run)
