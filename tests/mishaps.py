"""Causing a fault on one rank, and timing the error on the others."""

import os
import signal
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist

from ranks import check_sum

SLACK = 3.0  # Added to every promised time, for a busy machine.


def mark(me):
    """Records that the fault happens now."""
    draft = me.folder / f"fault{me.rank}"
    draft.write_text(str(time.monotonic()))
    draft.rename(me.folder / "fault")


def since_mark(me):
    return time.monotonic() - float((me.folder / "fault").read_text())


def die(me, number=signal.SIGKILL):
    mark(me)
    os.kill(os.getpid(), number)


def later(seconds, function, *arguments):
    threading.Timer(seconds, function, arguments).start()


def expect(me, kind, ranks, call=check_sum, *, within=1):
    """Checks that the call raises in time, counted from the mark. Returns the message."""
    with pytest.raises(kind) as caught:
        call()
    assert since_mark(me) < within + SLACK
    assert caught.value.ranks == ranks, caught.value
    return str(caught.value)


def interrupt(me, wait, *, within=1):
    """Checks that Ctrl-C ends the wait in time."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    later(0.3, die, me, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        wait()
    assert since_mark(me) < within + SLACK


def sum_for_ever(group=None, count=5):
    while True:
        check_sum(group, count)


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def all_pids(me):
    pids = [None] * me.size
    dist.all_gather_object(pids, os.getpid())
    me.meet()
    return pids


def is_stopped(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"


def init_on_store_of_rank_0(me):
    port_file = me.folder / "port"
    options = {"timeout": timedelta(seconds=30), "wait_for_workers": False}
    if me.rank == 0:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, **options)
        port_file.write_text(str(store.port))
    me.meet()
    if me.rank != 0:
        store = dist.TCPStore("127.0.0.1", int(port_file.read_text()), **options)
    me.init(store=store)
    return store


def footprint():
    """This process's resident megabytes, descriptors and threads."""
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    megabytes = pages * os.sysconf("SC_PAGE_SIZE") / 1e6
    return megabytes, len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))
