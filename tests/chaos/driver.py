"""Runs many seeds at once, each in a process of its own."""

import json
import os
import shutil
import sys
import time
import traceback
from dataclasses import dataclass, replace
from pathlib import Path

from ucc_safe import _native

from . import hosts, judge, stage
from .plan import Plan, make_plan


@dataclass
class Result:
    plan: Plan
    complaints: list
    worst_lag: float
    cpu_seconds: float
    folder: Path  # Kept only if there are complaints.

    def __str__(self):
        heading = f"{self.plan} (lag {self.worst_lag:.2f} s, logs in {self.folder})"
        return "\n  ".join([heading, *self.complaints])


def can_run(seed):
    return make_plan(seed).fault.kind != "partition" or hosts.available()


def run_seeds(seeds, folder, jobs, jitter=0):
    """Yields the results as they come."""
    # Once, and not in every rank.
    _native.load()
    __import__("ucc_safe.recovery")
    hosts.available()
    waiting, running = list(seeds)[::-1], {}
    while waiting or running:
        if waiting and len(running) < jobs:
            plan = replace(make_plan(waiting.pop()), jitter=jitter)
            place = folder / f"{plan.seed}-{time.monotonic_ns()}"
            place.mkdir(parents=True)
            running[_fork_seed(plan, place)] = plan, place
        time.sleep(0.02)
        for pid in list(running):
            ended, _, usage = os.wait4(pid, os.WNOHANG)
            if ended:
                plan, place = running.pop(pid)
                complaints, lag = json.loads((place / "verdict").read_text())
                if not complaints:
                    shutil.rmtree(place)
                yield Result(plan, complaints, lag, usage.ru_utime + usage.ru_stime, place)


def _fork_seed(plan, folder):
    sys.stdout.flush()
    if pid := os.fork():
        return pid
    try:
        try:
            evidence = stage.perform(plan, folder)
            verdict = judge.complaints(plan, evidence), evidence.worst_lag
        except Exception:
            verdict = [f"the driver failed: {traceback.format_exc()}"], 0
        (folder / "verdict").write_text(json.dumps(verdict))
    finally:
        os._exit(0)
