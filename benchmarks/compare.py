"""Runs ucc_safe beside every peer that is installed, and says which speed targets hold.

Prints Markdown, and writes it with JSON and plots to a folder. The exit status is 1 if a job
fails or a result is wrong; a missed target does not change it.
"""

import os
import sys
from pathlib import Path

from runner import progress
from runner.flags import Parser, at_least, parse_size, split_commas

PARTS = ("allreduce", "collectives", "dtypes", "crowded", "training", "checks", "scaling", "gpu")
LIBRARIES = ("ucc_safe", "gloo", "mpi", "ucxx", "add", "nccl", "raw_nccl")


def main() -> int:
    parser = Parser(description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", metavar="PART", help=f"{', '.join(PARTS)} (all)")
    add("--backends", nargs="+", metavar="NAME", help=f"{', '.join(LIBRARIES)} (all installed)")
    add("--sizes", nargs="+", type=parse_size, metavar="SIZE", help="instead of each part's own")
    add("--rounds", type=at_least(1), default=3, metavar="N", help="interleaved rounds (3)")
    add("--output", type=Path, default="build/benchmarks", metavar="FOLDER", help="(%(default)s)")
    flags = parser.parse_args()
    names, libraries = split_commas(flags.parts or []), split_commas(flags.backends or [])
    for kind, chosen, known in (("part", names, PARTS), ("backend", libraries, LIBRARIES)):
        if unknown := [name for name in chosen if name not in known]:
            parser.error(f"no {kind} {unknown[0]!r}: choose from {', '.join(known)}")
    if "TORCHELASTIC_RUN_ID" in os.environ:
        parser.error("this benchmark starts its own ranks: run it without torchrun")

    # Not at the top: importing torch takes seconds, which a bad flag should not cost.
    from comparison import run

    parts, skipped = run.choose(names or [*PARTS], libraries or [*LIBRARIES], flags.sizes)
    for name in [*names, *(libraries or ["ucc_safe"])]:
        if name in skipped:
            parser.error(f"cannot run {name}: {skipped[name]}")
    if not parts:
        parser.error("none of these parts uses any of these backends")
    try:
        flags.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the folder {flags.output}: {error.strerror}")
    if not os.access(flags.output, os.W_OK):
        parser.error(f"cannot write in {flags.output}")
    return 0 if run.compare(parts, skipped, flags.rounds, flags.output) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        progress.complain("compare.py: interrupted")
        sys.exit(130)
