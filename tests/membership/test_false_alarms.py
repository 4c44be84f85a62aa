"""A healthy job gets no error and no warning, and the watch over it costs little."""

import contextlib
import ctypes
import faulthandler
import hashlib
import os
import random
import signal
import socket
import stat
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from mishaps import (
    all_pids,
    die,
    expect,
    init_on_store_of_rank_0,
    interrupt,
    is_stopped,
    wait_until,
)
from ranks import check_sum
from ucc_safe import PeerError, status

IMPATIENT = {"UCC_SAFE_PEER_TIMEOUT": "1"}


def assert_silent(outcome):
    assert outcome.outputs == [""] * len(outcome.outputs)


def test_slow_rank_and_rank_that_holds_the_gil(run, engine):
    def body(me):
        if me.rank == 1:
            time.sleep(2)
        if me.rank == 2:
            ctypes.PyDLL(None).sleep(2)
        check_sum()

    assert_silent(run(body, 3, engine=engine, env=IMPATIENT))


def test_storm_of_harmless_signals(run, engine):
    def body(me):
        seen = []
        signal.signal(signal.SIGUSR1, lambda *_: seen.append(1))
        calm = threading.Event()

        def storm():
            libc = ctypes.CDLL(None)
            while not calm.wait(0.002):
                for thread in os.listdir("/proc/self/task"):
                    libc.tgkill(os.getpid(), int(thread), signal.SIGUSR1)

        threading.Thread(target=storm).start()
        me.init()
        for count in [1, 1000, 500_000]:
            time.sleep(0.05 * me.rank)
            check_sum(dist.new_group(), count)
            dist.send(torch.ones(count), 1) if me.rank == 0 else dist.recv(torch.ones(count), 0)
        dist.destroy_process_group()
        calm.set()
        assert seen

    assert_silent(run(body, 2, engine=engine, init=False))


def test_rank_that_finishes_first(run, engine):
    def body(me):
        rest = dist.new_group([1, 2])
        x = torch.full((100_000,), float(me.rank == 0))
        dist.broadcast(x, 0)
        if me.rank == 0:
            dist.send(torch.full((3,), 8.0), 1)
            dist.destroy_process_group()
            os._exit(0)
        time.sleep(0.6)
        assert x.eq(1).all()
        if me.rank == 1:
            dist.recv(x[:3], 0)
            assert x[:3].eq(8).all()
        check_sum(rest)
        assert status()["error"] is None

    assert_silent(run(body, 3, engine=engine, dies=[0]))


def test_job_suspended_and_resumed_as_a_whole(run, engine):
    """For longer than the peer timeout, the stall warning and the timeout of a waiting call."""

    def body(me):
        if me.rank == 3:  # The scheduler.
            me.meet()
            pids = [int(pid) for pid in (me.folder / "pids").read_text().split()]
            time.sleep(0.1)
            for number, pause in [(signal.SIGSTOP, 3.5), (signal.SIGCONT, 0.1)]:
                for pid in pids:
                    os.kill(pid, number)
                time.sleep(pause)
            return me.meet(0, 1)
        me.init(world_size=3)
        group = dist.new_group(timeout=timedelta(seconds=3))
        with open(me.folder / "pids", "a") as pids:
            print(os.getpid(), file=pids)
        me.meet()
        if me.rank == 2:
            me.meet(0, 1)
        check_sum(group)
        time.sleep(0.5)
        check_sum()

    env = IMPATIENT | {"UCC_SAFE_STALL_WARNING": "3"}
    assert_silent(run(body, 4, engine=engine, env=env, init=False))


def test_peer_timeout_of_zero_waits_for_a_frozen_rank(run):
    def body(me):
        pids = all_pids(me)
        if me.rank == 1:
            die(me, signal.SIGSTOP)
        else:
            wait_until(lambda: is_stopped(pids[1]))
            threading.Timer(1.5, os.kill, [pids[1], signal.SIGCONT]).start()
        check_sum()

    assert_silent(run(body, 2, env={"UCC_SAFE_PEER_TIMEOUT": "0"}))


def test_groups_without_the_lost_host_of_the_store_keep_working(run, engine):
    def body(me):
        init_on_store_of_rank_0(me)
        rest = dist.new_group([1, 2])
        me.meet()
        if me.rank == 0:
            die(me)
        expect(me, PeerError, [0])
        for count in [1, 500_000]:
            check_sum(rest, count)
        x = torch.full((9,), float(me.rank))
        dist.send(x, 2, rest) if me.rank == 1 else dist.recv(x, 1, rest)
        assert x.eq(1).all() and status(rest)["error"] is None
        dist.destroy_process_group()

    run(body, 3, engine=engine, init=False, dies=[0])


@pytest.mark.parametrize("days", [25, 365 * 300, 10**7])
def test_any_timeout_works(run, engine, days):
    """These overflow 32 bits of milliseconds, and 64 of nanoseconds and of microseconds."""

    def body(me):
        time.sleep(0.1 * me.rank)
        me.init(timeout=days * 86400)
        time.sleep(0.1 * me.rank)
        check_sum()
        time.sleep(0.1 * me.rank)
        dist.barrier(async_op=True).wait(timedelta(days=days))

    env = {"UCC_SAFE_PEER_TIMEOUT": str(days * 86400), "UCC_SAFE_STALL_WARNING": "1e300"}
    assert_silent(run(body, 2, engine=engine, env=env, init=False))


def own_listeners():
    found = set()
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(fd).st_mode):
                with socket.socket(fileno=os.dup(fd)) as one:
                    if one.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                        found.add((one.family, one.getsockname()))
    return found


def test_stray_connections_change_nothing(run):
    def body(me):
        inherited = own_listeners()
        me.init()
        ports = [
            name[1] for family, name in own_listeners() - inherited if family != socket.AF_UNIX
        ]
        assert ports
        dice = random.Random(me.rank)
        payloads = [b"", b"GET / HTTP/1.1\r\n\r\n", bytes(4096), b"\xff" * 4096]
        payloads += [dice.randbytes(length) for length in (1, 7, 64, 20_000)]
        strays = []
        for port in ports:
            for payload in payloads * 12:  # More than the monitor keeps.
                strays.append(socket.create_connection(("127.0.0.1", port), 10))
                with contextlib.suppress(OSError):
                    strays[-1].sendall(payload)
        check_sum()
        for stray in strays[::2]:
            stray.close()
        time.sleep(0.5)
        check_sum(dist.new_group())
        me.meet()
        if me.rank == 2:
            die(me)
        expect(me, PeerError, [2])

    assert_silent(run(body, 3, engine="shm", init=False, dies=[2]))


def compute_without_python():
    """Long calls that release the GIL, as torch's operators do."""
    while True:
        hashlib.pbkdf2_hmac("sha256", b"", b"", 4_000_000)


# Python raises only when the computation's current call has returned.
@pytest.mark.parametrize(
    ("activity", "within"), [(lambda: time.sleep(10), 1), (compute_without_python, 30)]
)
def test_ctrl_c_that_the_program_catches_fails_no_group(run, activity, within):
    def body(me):
        if me.rank == 1:
            me.meet()
        x = torch.ones(1)
        work = dist.all_reduce(x, async_op=True)
        if me.rank == 0:
            interrupt(me, activity, within=within)
            time.sleep(0.6)
            me.meet()
        work.wait()
        assert x == 2

    assert_silent(run(body))


def test_crash_of_a_forked_child_is_not_the_rank_s(run, engine):
    def body(me):
        faulthandler.enable(sys.stderr)  # pytest's would write among its results.
        if (child := os.fork()) == 0:
            os.abort()
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGABRT
        time.sleep(0.3)
        check_sum()

    assert "died of" not in "".join(run(body, 2, engine=engine).outputs)


def share_of_a_core(wait):
    cpu, wall = time.process_time(), time.monotonic()
    wait()
    return (time.process_time() - cpu) / (time.monotonic() - wall)


def test_cost_of_idling_and_of_waiting(run, engine):
    def body(me):
        check_sum()
        time.sleep(0.2)
        idle = share_of_a_core(lambda: time.sleep(1.5))
        if me.rank == 0:
            time.sleep(1.5)
            dist.send(torch.ones(1), 2)
            check_sum()
            return idle, 0
        if me.rank == 1:
            return idle, share_of_a_core(check_sum)
        work = dist.all_reduce(torch.full((5,), 3.0), async_op=True)
        waiting = share_of_a_core(lambda: dist.recv(torch.ones(1), 0))
        work.wait()
        return idle, waiting

    for idle, waiting in run(body, 3, engine=engine).values:
        assert idle < 0.01 and waiting < 0.10
