"""Compares the host's time for one small all_reduce on ucc_safe and on NCCL (Gloo on CPU).

Starts its own ranks, or joins those of torchrun.
"""

import sys

from runner import launch, progress
from runner.flags import Parser, at_least, parse_size


def main() -> int:
    parser = Parser(description=__doc__)
    add = parser.add_argument
    add("-b", "--bytes", type=parse_size, default=8, metavar="SIZE", help="of the tensor (8)")
    add("-n", "--iters", type=at_least(1), default=20, metavar="N", help="calls in a turn (20)")
    add("--rounds", type=at_least(1), default=50, metavar="N", help="turns of each backend (50)")
    launch.add_flags(parser)
    flags = parser.parse_args()
    launch.check_flags(parser, flags)
    launch.choose_device(parser, flags)
    peer = "nccl" if flags.device == "cuda" else "gloo"
    launch.check_machine(parser, flags, ["ucc_safe", peer], flags.bytes)

    # Not at the top: importing torch takes seconds, which a bad flag should not cost.
    from runner.host_time import HostTime

    task = HostTime(peer, flags.bytes, flags.iters, flags.rounds, flags.json)
    return launch.run(parser, flags, task.run)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        progress.complain("launch_time.py: interrupted")
        sys.exit(130)
