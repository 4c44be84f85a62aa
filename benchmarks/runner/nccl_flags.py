"""The flags of nccl-tests that change nothing here: each value is accepted, or told why not."""

import argparse
from functools import partial

from runner.flags import Parser, at_least

# The one value that means what we do anyway, and why no other is taken.
_FIXED = {
    ("-m", "--agg_iters"): (1, "torch has no public way to group collectives, so raise -n"),
    ("-G", "--cudagraph"): (0, "calls are timed as Python makes them, not replayed from a graph"),
    ("-C", "--report_cputime"): (0, "launch_time.py measures the host's time"),
    ("-R", "--local_register"): (0, "buffers are plain tensors, which nothing registers"),
    ("-D", "--device_implementation"): (0, "torch does not call the kernels of nccl-tests"),
    ("-x", "--cta_policy"): (0, "groups are made with NCCL's default options"),
    ("-u", "--unalign"): (0, "buffers start where torch's allocator puts them"),
    ("-I", "--per_iter_timing"): (0, "calls are timed in batches, of which -N prints several"),
    ("-S", "--report_timestamps"): (0, "the table has no such column; -J records the date"),
    ("-M", "--memory"): (0, "memory use is not measured"),
}
_IGNORED = (
    ("-p", "--parallel_init"),  # each rank is a process, so all start at once
    ("-y", "--stream_null"),  # torch chooses the streams
    ("-V", "--device_cta_count"),  # counts only with -D
    ("-K", "--per_iter_skip"),  # counts only with -I
)


def add_to(parser: Parser) -> None:
    for names, (value, reason) in _FIXED.items():
        parser.add_argument(*names, type=partial(_only, value, reason), help=argparse.SUPPRESS)
    for names in _IGNORED:
        parser.add_argument(*names, type=at_least(0), help=argparse.SUPPRESS)
    fixed = ", ".join(f"{short} {value}" for (short, _), (value, _) in _FIXED.items())
    ignored = ", ".join(short for short, _ in _IGNORED)
    parser.epilog = f"Accepted as nccl-tests spells them, with no effect: {fixed}, {ignored}."


def _only(value: int, reason: str, text: str) -> int:
    if text != str(value):
        raise argparse.ArgumentTypeError(f"only {value} is supported: {reason}")
    return value
