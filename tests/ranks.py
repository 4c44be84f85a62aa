"""Runs a function on real ranks, forked from this process so that torch is imported only once."""

import contextlib
import faulthandler
import mmap
import os
import pickle
import re
import signal
import sys
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist


@dataclass
class Rank:
    rank: int
    size: int
    folder: Path
    arrivals: memoryview

    def init(self, timeout=30, **kwargs):
        if "store" not in kwargs:
            kwargs.setdefault("init_method", f"file://{self.folder}/store")
        kwargs = {"rank": self.rank, "world_size": self.size, **kwargs}
        dist.init_process_group("ucc_safe", timeout=timedelta(seconds=timeout), **kwargs)

    def meet(self, *absent):
        """A barrier that does not use the backend."""
        self.arrivals[self.rank] += 1
        present = [rank for rank in range(self.size) if rank not in absent]
        while any(self.arrivals[rank] < self.arrivals[self.rank] for rank in present):
            time.sleep(0.001)


@dataclass
class Outcome:
    values: list  # What each rank returned; None for one that died.
    outputs: list  # Each rank's stdout and stderr.
    pids: list


def check_sum(group=None, count=5):
    """One allreduce, checked."""
    members = dist.get_process_group_ranks(group or dist.group.WORLD)
    x = torch.full((count,), dist.get_rank() + 1.0)
    dist.all_reduce(x, group=group)
    assert x.eq(sum(members) + len(members)).all()


def run_ranks(body, size, folder, *, env=None, init=True, dies=(), limit=60):
    """Calls body(me) on each rank, and fails the test unless all but `dies` return in time.

    A rank that has returned stays alive until the others have too.
    """
    arrivals = memoryview(mmap.mmap(-1, 8 * size)).cast("q")
    pids = []
    sys.stdout.flush()
    try:
        for rank in range(size):
            if (pid := os.fork()) == 0:
                _rank_main(body, Rank(rank, size, folder, arrivals), env or {}, init, limit)
            pids.append(pid)
        problem = _await_ranks(pids, folder, dies, limit)
    finally:
        for pid in pids:
            for kill in (os.killpg, os.kill):
                with contextlib.suppress(ProcessLookupError):
                    kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    outputs = [(folder / f"{rank}.log").read_text(errors="replace") for rank in range(size)]
    # From torch 2.15, its recorder warns when a process gets a new rank.
    outputs = [re.sub(r".*FlightRecorderHook.*\n", "", output) for output in outputs]
    if problem:
        logs = "".join(f"--- rank {rank}\n{text[-4000:]}" for rank, text in enumerate(outputs))
        pytest.fail(f"{problem}\n{logs}", pytrace=False)
    results = [folder / f"{rank}.result" for rank in range(size)]
    values = [pickle.loads(path.read_bytes()) if path.exists() else None for path in results]
    return Outcome(values, outputs, pids)


def _rank_main(body, me, env, init, limit):
    try:
        os.setpgid(0, 0)
        # torch renews its pool of threads after a fork, and aborts if two threads do so at once.
        torch.set_num_threads(1)
        log = os.open(me.folder / f"{me.rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        sys.stdout = sys.stderr = os.fdopen(log, "w", buffering=1)
        # Shows where a hung rank is.
        faulthandler.register(signal.SIGALRM, log, chain=False)
        signal.setitimer(signal.ITIMER_REAL, limit - 0.5)
        os.environ.update(env)
        if init:
            me.init()
        draft = me.folder / f"{me.rank}.draft"
        draft.write_bytes(pickle.dumps(body(me)))
        draft.rename(draft.with_suffix(".result"))
        time.sleep(limit)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _await_ranks(pids, folder, dies, limit):
    waiting = [rank for rank in range(len(pids)) if rank not in dies]
    deadline = time.monotonic() + limit
    while waiting := [rank for rank in waiting if not (folder / f"{rank}.result").exists()]:
        for rank in waiting:
            if ended := os.waitid(os.P_PID, pids[rank], os.WEXITED | os.WNOHANG | os.WNOWAIT):
                how = "raised" if ended.si_code == os.CLD_EXITED else "died of a signal"
                return f"rank {rank} {how} ({ended.si_status})"
        if time.monotonic() > deadline:
            return f"ranks {waiting} hung for {limit} s"
        time.sleep(0.002)
    return None
