"""Builds ucc_safe under build/, tests and benchmarks it on this machine's GPUs, and reports.

It takes under ten minutes, needs no network and no UCC, and installs nothing.
"""

import argparse
import importlib.util
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from limited import run_until

ROOT = Path(__file__).resolve().parents[2]
WORK = ROOT / "build" / "hardware"
SITE = WORK / "site"
_MOST_LINES = 16
_LOOPBACK = ("UCC_SAFE_INTERFACE", "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "UCX_NET_DEVICES")


@dataclass(frozen=True)
class Step:
    name: str
    seconds: int  # It also gets what earlier steps have left over.
    arguments: list[str]  # for Python
    quoted: str  # Matches the parts of its log that go into the report.
    needs: tuple[str, ...] = ("machine", "build")
    proof: str = ""  # What its log must say, if a status of 0 proves too little.


def plan(folder: Path, slower: float) -> Iterator[Step]:
    """Yields each step once the one before it has run. Their seconds add up to 570."""
    yield Step("machine", 30, ["tests/hardware/machine.py"], ".+", needs=())
    found = re.search(r"^GPUs: (\d+)", (folder / "machine.log").read_text(), re.MULTILINE)
    gpus = int(found[1]) if found else 0

    pip = "-m pip install -v --no-index --no-deps --no-build-isolation --no-cache-dir --target"
    quoted = r"ucc_safe: (using|building) .*|.*error:.*"
    yield Step("build", 150, [*pip.split(), str(SITE), "."], quoted, needs=("machine",))

    pytest = "-m pytest tests/gpu -m gpu -v -rfE -p no:cacheprovider"
    if importlib.util.find_spec("pytest_timeout"):
        pytest += f" --timeout {90 * slower:g}"
    if importlib.util.find_spec("xdist"):
        pytest += f" -n {max(1, min(4, len(os.sched_getaffinity(0)) // 4))}"
    quoted = r"^(FAILED|ERROR) .*|\d+ \w+.* in \d+\.\d+s"
    yield Step("tests", 190, pytest.split(), quoted, proof=" passed")

    assumptions = ["tests/hardware/assumptions.py", "--slower", str(slower)]
    yield Step("assumptions", 110, assumptions, "^(ok|FAILED|seen) .*", needs=("machine",))

    # Ranks that share a GPU take turns on it, so each call lasts milliseconds.
    allreduce = "benchmarks/allreduce.py --device cuda --backends ucc_safe nccl -f 16"
    allreduce += " --ranks 2 -b 256 -e 16M -n 10" if gpus < 2 else f" --ranks {gpus} -b 1K -e 64M"
    quoted = r"^# ucc_safe.*|^# Time in us.*(\n#.*)*"
    yield Step("allreduce", 50, allreduce.split(), quoted, proof="route nccl")

    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    script = ["benchmarks/launch_time.py", "--rounds", "15"]
    if gpus < 2:  # NCCL lets ranks share a GPU if it takes them to be on different hosts.
        script[:0] = ["--no-python", "sh", "-c", 'NCCL_HOSTID=$RANK exec "$0" "$@"', sys.executable]
    quoted = r"^# The host's time.*(\n[# ] .*)*"
    yield Step("launch_time", 40, torchrun.split() + script, quoted, proof="route nccl")


def prepare() -> None:
    """Sets what every step inherits. Of an earlier run, only CMake's folder is kept."""
    os.chdir(ROOT)
    scratch = WORK / "setuptools"
    for folder in (SITE, scratch):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
    config = scratch / "setup.cfg"
    config.write_text(f"[build]\nbuild_base = {scratch}\n[egg_info]\negg_base = {scratch}\n")
    os.environ.update(
        dict.fromkeys(_LOOPBACK, "lo"),
        NCCL_IB_DISABLE="1",
        DIST_EXTRA_CONFIG=str(config),
        UCC_SAFE_BUILD_DIR=str(WORK / "cmake"),
        PYTHONPATH=os.pathsep.join(filter(None, (str(SITE), os.environ.get("PYTHONPATH")))),
        PYTHONUNBUFFERED="1",
    )
    os.environ.setdefault("UCC_SAFE_WITH_UCC", "ON" if os.environ.get("UCC_HOME") else "OFF")


def perform(step: Step, deadline: float, log: Path) -> tuple[bool, list[str]]:
    """Returns whether the step passed, and its part of the report."""
    started = time.monotonic()
    status = run_until(deadline, [sys.executable, *step.arguments], log)
    text = log.read_text(errors="replace")
    parts = re.finditer(step.quoted, text, re.MULTILINE)
    quoted = [line for part in parts for line in part[0].splitlines() if line != "#"]
    verdict = "passed"
    if status is None:
        verdict = "FAILED, out of time"
    elif status != 0:
        verdict = f"FAILED with status {status}"
    elif step.proof not in text:
        verdict = f"FAILED, its log does not say {step.proof.strip()!r}"
    if status != 0 and not any(line.startswith("FAILED") for line in quoted):
        quoted += [line for line in text.strip().splitlines()[-4:] if line not in quoted]
    if len(quoted) > _MOST_LINES:
        quoted = [f"({len(quoted) - _MOST_LINES} more in {log.name})", *quoted[-_MOST_LINES:]]
    heading = f"{step.name}: {verdict} ({time.monotonic() - started:.0f} s)"
    return verdict == "passed", [heading, *(f"  {line[:160]}" for line in quoted)]


def main() -> int:
    parser = argparse.ArgumentParser(prog="tests/hardware/run", description=__doc__)
    add = parser.add_argument
    add("folder", nargs="?", type=Path, default=WORK / "results", help="for report.txt and logs")
    add("--slower", type=float, default=1, metavar="FACTOR", help="multiplies every time limit")
    options = parser.parse_args()
    if not 0 < options.slower <= 1000:
        parser.error("--slower takes a factor above 0, up to 1000")
    folder = options.folder.resolve()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        report = (folder / "report.txt").open("w", buffering=1)
    except OSError as error:
        parser.error(f"cannot write to {folder}: {error.strerror}")
    prepare()

    def say(*lines: str) -> None:  # At once, in case the machine is taken away.
        for file in (report, sys.stdout):
            print(*lines, "", sep="\n", file=file, flush=True)

    say(f"ucc_safe's hardware check, {time.strftime('%Y-%m-%d %H:%M %Z')}")
    if "cudasim" in os.environ.get("LD_PRELOAD", ""):
        say("A REHEARSAL on simulated GPUs: it says nothing about hardware.")
    started = deadline = time.monotonic()
    failed = []
    for step in plan(folder, options.slower):
        deadline += step.seconds * options.slower
        log = folder / f"{step.name}.log"
        log.unlink(missing_ok=True)
        if missing := next((name for name in step.needs if name in failed), None):
            passed, lines = False, [f"{step.name}: not run, because {missing} failed"]
        else:
            passed, lines = perform(step, deadline, log)
        if not passed:
            failed.append(step.name)
        say(*lines)
    verdict = f"FAILED: {', '.join(failed)}" if failed else "All passed"
    say(f"{verdict} ({time.monotonic() - started:.0f} s). The logs are in {folder}.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
