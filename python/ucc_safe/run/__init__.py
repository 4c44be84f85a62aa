"""`ucc-safe run`: torchrun, with an agent that knows of ucc_safe."""

import argparse
import functools
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from unittest import mock

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, record
from torch.distributed.elastic.rendezvous import RendezvousError

from .agent import Agent
from .loopback import stores_on_loopback
from .replacing_agent import ReplacingAgent
from .reports import Reports

# What torchrun raises for a bad flag, a program that is missing, or a rendezvous that fails.
_LAUNCH_ERRORS = (AssertionError, OSError, RendezvousError, RuntimeError, ValueError)


def main(argv: Sequence[str]) -> int:
    """Runs this node's part of a job, and returns the exit status."""
    arguments = _parse(argv)
    os.environ.setdefault("UCC_SAFE_REPLACE", "nccl,gloo")
    reports, keeps_reports = Reports(arguments.log_dir), False
    agent: Callable[..., Agent] = functools.partial(Agent, reports)
    if arguments.max_replacements:
        os.environ.setdefault("UCC_SAFE_KEEP_GPU", "1")
        agent = functools.partial(ReplacingAgent, arguments.max_replacements, reports)
    # The rendezvous waits in native code, which Python's handler of Ctrl-C cannot interrupt.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        # As of torch 2.16, torchrun has no argument for another agent.
        with (
            mock.patch("torch.distributed.launcher.api.LocalElasticAgent", agent),
            stores_on_loopback(arguments),
        ):
            record(torchrun.run)(arguments)
    except ChildFailedError as error:
        print(f"{error}\n\n{reports.verdict(str(error))}", file=sys.stderr)
        keeps_reports = bool(reports.latest())
        return 1
    except SignalException as error:
        return 128 + error.sigval
    except _LAUNCH_ERRORS as error:
        print(f"ucc-safe run: {_describe(error)}", file=sys.stderr)
        if keeps_reports := bool(reports.latest()):  # A restart has failed.
            print(f"\n{reports.verdict('')}", file=sys.stderr)
        return 1
    finally:
        if not keeps_reports:
            reports.remove_if_temporary()
    return 0


def _describe(error: BaseException) -> str:
    """Includes the cause, to which torch's messages refer."""
    text = "".join(traceback.format_exception_only(error)).strip()
    return f"{text}\n  caused by {_describe(error.__cause__)}" if error.__cause__ else text


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = torchrun.get_args_parser()
    parser.prog = "ucc-safe run"
    parser.description = (
        "Starts a job as torchrun does. Groups that ask for NCCL or Gloo run on ucc_safe, and a "
        "job that fails ends with the cause."
    )
    parser.add_argument(
        "--max-replacements",
        "--max_replacements",
        type=int,
        default=0,
        metavar="N",
        help="how many lost workers this node replaces while the others keep running (default: 0)",
    )
    arguments = parser.parse_args(argv)
    if re.fullmatch(r"0+|-[0-9]+", arguments.nproc_per_node) or arguments.monitor_interval <= 0:
        parser.error("--nproc-per-node and --monitor-interval must be positive")
    if arguments.max_replacements < 0:
        parser.error("--max-replacements must not be negative")
    if arguments.max_replacements:
        for is_given, what in [
            (arguments.max_restarts, "--max-restarts"),
            (arguments.run_path, "--run-path"),
            (len(set(arguments.nnodes.split(":"))) > 1, "a range of --nnodes"),
            (arguments.rdzv_backend not in ("static", "c10d"), "this --rdzv-backend"),
            ("store_type=file" in arguments.rdzv_conf, "store_type=file"),
        ]:
            if is_given:
                parser.error(f"--max-replacements does not work with {what}")
    return arguments
