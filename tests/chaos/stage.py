"""Runs one plan on forked ranks, and gathers the evidence."""

import contextlib
import faulthandler
import json
import os
import resource
import signal
import socket
import sys
import time
import traceback
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from . import hosts
from .plan import PEER_TIMEOUT
from .player import Player, note

HANG_SECONDS = 45
POLL_SECONDS = 0.03
RAISED = 70  # The exit status after an exception that no plan allows.


@dataclass
class Evidence:
    events: list = field(default_factory=list)
    statuses: dict = field(default_factory=dict)  # Of the ranks that ended by themselves.
    leftovers: list = field(default_factory=list)
    worst_lag: float = 0  # How much later than asked this process was woken: a sign of load.


def perform(plan, folder):
    """Call it in a process of its own, which it changes for good."""
    hosts.adopt_orphans()
    if hosts.available():
        hosts.isolate_shared_memory()
    networks = hosts.make_two() if plan.far and hosts.available() else None
    (folder / "journal").touch()
    (folder / "home").mkdir()
    with socket.create_server((hosts.ADDRESSES[0] if networks else "127.0.0.1", 0)) as listener:
        pids = [_fork_rank(plan, rank, folder, networks, listener) for rank in range(plan.size)]
    evidence = Evidence()
    try:
        _watch(plan, folder, networks, pids, evidence)
    finally:
        hung = [pid for rank, pid in enumerate(pids) if rank not in evidence.statuses]
        for number in (signal.SIGALRM, signal.SIGKILL):  # The first prints its stack.
            for pid in hung:
                os.kill(pid, number)
                time.sleep(0.1)
        for pid in hung:
            os.waitpid(pid, 0)
    evidence.events = _read_journal(folder)
    evidence.leftovers = _leftovers(folder)
    return evidence


def _fork_rank(plan, rank, folder, networks, listener):
    if pid := os.fork():
        return pid
    status = RAISED
    try:
        log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        sys.stdout = sys.stderr = os.fdopen(log, "w", buffering=1)
        faulthandler.disable()
        faulthandler.register(signal.SIGALRM, log, chain=False)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.chdir(folder / "home")
        os.environ.update(TMPDIR=os.getcwd(), UCC_SAFE_ENGINES=plan.engines)
        if plan.has_silence:
            os.environ["UCC_SAFE_PEER_TIMEOUT"] = str(PEER_TIMEOUT)
        if networks:
            hosts.enter(networks[rank in plan.far])
        store = _open_store(plan, rank, folder, listener)
        status = Player(plan, rank, folder).play(store)
        if (plan.store, rank, status) == ("tcp", 0, 0):
            _keep_hosting(plan, folder)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _open_store(plan, rank, folder, listener):
    address = listener.getsockname()
    fd = listener.detach() if rank == 0 else listener.close()
    if plan.store == "file":
        store = dist.FileStore(str(folder / "store"))
    else:
        options = {"timeout": timedelta(seconds=HANG_SECONDS), "wait_for_workers": False}
        store = dist.TCPStore(*address, is_master=rank == 0, master_listen_fd=fd, **options)
    # Connecting is torch's own affair, so no fault comes before all have.
    note(folder, rank, "ready")
    while (folder / "journal").read_text().count('"ready"') < plan.size:
        time.sleep(POLL_SECONDS)
    return store


def _keep_hosting(plan, folder):
    """The others may yet make a group that this rank is not in."""
    over = ("finished", "error", "fault")
    while set(range(plan.size)) - {e["rank"] for e in _read_journal(folder) if e["event"] in over}:
        time.sleep(POLL_SECONDS)


def _watch(plan, folder, networks, pids, evidence):
    deadline = time.monotonic() + HANG_SECONDS
    frozen, is_cut = set(), False
    while len(evidence.statuses) < len(pids) and (before := time.monotonic()) < deadline:
        time.sleep(POLL_SECONDS)
        evidence.worst_lag = max(evidence.worst_lag, time.monotonic() - before - POLL_SECONDS)
        for rank in set(range(len(pids))) - set(evidence.statuses):
            pid, status = os.waitpid(pids[rank], os.WNOHANG | os.WUNTRACED)
            if pid and os.WIFSTOPPED(status):
                frozen.add(rank)
            elif pid:
                frozen.discard(rank)
                evidence.statuses[rank] = os.waitstatus_to_exitcode(status)
        if networks and not is_cut and "cut wanted" in (folder / "journal").read_text():
            is_cut = True
            note(folder, None, "fault", kind="partition")
            hosts.cut(networks, plan.variant == "resets")
            note(folder, None, "cut")
        if len(frozen) + len(evidence.statuses) == len(pids):
            while frozen:
                note(folder, rank := frozen.pop(), "woken")
                os.kill(pids[rank], signal.SIGCONT)


def _read_journal(folder):
    return [json.loads(line) for line in (folder / "journal").read_text().split("\n")[:-1]]


def _leftovers(folder):
    found = [f"file {path.name}" for path in (folder / "home").iterdir()]
    if hosts.available():
        found += [f"file {path}" for path in Path("/dev/shm").iterdir()]
        found += [
            f"segment {row}" for row in Path("/proc/sysvipc/shm").read_text().splitlines()[1:]
        ]
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
        found.append("a process")
    return found
