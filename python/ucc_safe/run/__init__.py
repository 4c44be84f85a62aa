"""`ucc-safe run`: torchrun, with an agent that knows of ucc_safe."""

import argparse
import functools
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from unittest import mock

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, record

from .agent import Agent
from .loopback import stores_on_loopback
from .replacing_agent import ReplacingAgent
from .reports import Reports


def main(argv: Sequence[str]) -> int:
    """Runs this node's part of a job, and returns the exit status."""
    arguments = _parse(argv)
    os.environ.setdefault("UCC_SAFE_REPLACE", "nccl,gloo")
    folder, is_temporary = _report_folder(arguments.log_dir)
    os.environ["UCC_SAFE_REPORT_DIR"] = str(folder)
    reports = Reports(folder)
    agent: Callable[..., Agent] = functools.partial(Agent, reports)
    if arguments.max_replacements:
        os.environ.setdefault("UCC_SAFE_KEEP_GPU", "1")
        agent = functools.partial(ReplacingAgent, arguments.max_replacements, reports)
    try:
        # As of torch 2.16, torchrun has no argument for another agent.
        with (
            mock.patch("torch.distributed.launcher.api.LocalElasticAgent", agent),
            stores_on_loopback(arguments),
        ):
            record(torchrun.run)(arguments)
    except ChildFailedError as error:
        print(f"{error}\n\n{reports.verdict(str(error))}", file=sys.stderr)
        is_temporary &= not reports.latest()
        return 1
    except SignalException as error:
        return 128 + error.sigval
    finally:
        if is_temporary:
            shutil.rmtree(folder, ignore_errors=True)
    return 0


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


def _report_folder(log_dir: str | None) -> tuple[Path, bool]:
    """Returns the folder, and whether it is temporary."""
    if chosen := os.environ.get("UCC_SAFE_REPORT_DIR"):
        return Path(chosen).absolute(), False
    if log_dir and log_dir != os.devnull:
        return Path(log_dir, "reports").absolute(), False
    return Path(tempfile.mkdtemp(prefix="ucc_safe-reports-")), True
