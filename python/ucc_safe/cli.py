"""The `ucc-safe` command."""

import argparse
import contextlib
import io
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from . import explain, top
from .doctor.checks import run_checks
from .doctor.render import render
from .wording import printable


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one subcommand and returns the exit status."""
    parser = argparse.ArgumentParser(prog="ucc-safe", description="Tools for distributed jobs.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_doctor(commands.add_parser("doctor", help="say whether a job would run here"))
    _add_explain(commands.add_parser("explain", help="say which rank failed first, and why"))
    _add_top(commands.add_parser("top", help="show what each rank of a running job is doing"))
    commands.add_parser("run", help="start a job; takes torchrun's flags")
    argv = sys.argv[1:] if argv is None else argv
    if argv and argv[0] == "run":  # It has torchrun's parser, and is slow to import.
        try:
            from . import run

            return run.main(argv[1:])
        except KeyboardInterrupt:
            return 128 + signal.SIGINT
    arguments = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Logs may hold any characters.
    try:
        status = int(arguments.run(arguments))
        sys.stdout.flush()
    except (explain.InputError, top.NoJob) as error:
        print(f"ucc-safe {argv[0]}: {printable(str(error), 5000)}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # As with `| head`. Without the dup2, the flush at exit fails too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status


def _add_doctor(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Checks this host. Started on every rank by a launcher such as srun, it checks all "
        "hosts and the network between them."
    )
    parser.epilog = "The exit status is 1 if a job would fail, and otherwise 0."
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--limit",
        type=_limit,
        default=30.0,
        metavar="SECONDS",
        help="end within this time (default: %(default)g)",
    )
    parser.set_defaults(run=_doctor)


def _limit(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 5 <= (seconds := float(text)) <= 3600:
            return seconds
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 5 to 3600")


def _doctor(arguments: argparse.Namespace) -> int:
    report = run_checks(arguments.limit)
    if report.should_print:
        print(report.to_json() if arguments.json else render(report))
    return 0 if report.ok else 1


def _add_explain(parser: argparse.ArgumentParser) -> None:
    parser.description = "Says what failed first in a job, and which errors only followed."
    parser.epilog = (
        f"Limits: {explain.LIMITS}. The exit status is 0 if a cause was found, 1 if none was, "
        "and 2 if the input cannot be read."
    )
    parser.add_argument(
        "paths",
        nargs="+",
        type=Path,
        metavar="PATH",
        help="a report from UCC_SAFE_REPORT_DIR, a log (plain or gzip), a Flight Recorder dump, "
        "a folder of these, or - for standard input",
    )
    parser.add_argument("--json", action="store_true", help="print the verdict as JSON")
    parser.set_defaults(run=_explain)


def _explain(arguments: argparse.Namespace) -> int:
    explanation = explain.explain(arguments.paths)
    print(explanation.json if arguments.json else explanation.text)
    return 0 if explanation.cause_found else 1


def _add_top(parser: argparse.ArgumentParser) -> None:
    parser.description = "Shows a running job: who waits, in which call, for whom, and who is slow."
    parser.epilog = "The exit status is 2 if the job cannot be reached."
    parser.add_argument(
        "--pid", type=int, required=True, help="any rank of the job on this host, or its launcher"
    )
    forms = parser.add_mutually_exclusive_group()
    for form, name in (("json", "JSON"), ("prometheus", "Prometheus metrics")):
        forms.add_argument(
            f"--{form}", dest="form", action="store_const", const=form, help=f"print {name} once"
        )
    parser.set_defaults(run=_top, form="screen")


def _top(arguments: argparse.Namespace) -> int:
    top.show(arguments.pid, arguments.form)
    return 0
