"""`ucc-safe top`."""

import contextlib
import ctypes
import io
import json
import os
import pty
import re
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist

from mishaps import all_pids, is_stopped, wait_until
from ranks import check_sum
from ucc_safe import cli
from ucc_safe.top import client, screen


def top(pid, *flags):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert cli.main(["top", "--pid", str(pid), *flags]) == 0
    return output.getvalue()


def test_a_hung_job_through_a_rank_that_holds_the_gil(run):
    def tokenize():
        ctypes.PyDLL(None).sleep(60)

    def body(me):
        pids = all_pids(me)
        pairs = dist.new_group([0, 1], group_desc="tp"), dist.new_group([1, 2])
        check_sum(count=1000)
        if me.rank == 2:
            tokenize()
        elif me.rank < 2:
            check_sum(pairs[me.rank])
        time.sleep(0.6)
        view = json.loads(top(pids[2], "--json"))
        assert [rank["pid"] for rank in view["ranks"]] == pids
        return view, top(pids[0]), top(pids[1], "--prometheus")

    view, text, metrics = run(body, 4, dies=[0, 1, 2]).values[3]
    assert view["waiting_for"] == [2] and view["cycles"] == view["slow"] == []
    assert [rank["state"] for rank in view["ranks"]] == ["waiting"] * 2 + ["running"] * 2
    assert view["ranks"][0]["call"] == 'all_reduce (call 1) of group "tp"'
    assert "in tokenize" in view["ranks"][2]["stack"]
    assert re.search(r"Waiting for: rank 2 \(.*\n\nRANKS.*\n2 +running .*\n .* in tokenize", text)
    assert re.search(r"^0-1 +waiting \d+ s", text, re.M)
    assert re.search(r'^ucc_safe_awaited{.*rank="2".*} 1$', metrics, re.M)
    assert int(re.search(r'^ucc_safe_bytes_total{.*rank="1".*} (\d+)$', metrics, re.M)[1]) >= 4000


def test_frozen_and_dead_ranks(run):
    def body(me):
        pids = all_pids(me)
        me.meet()
        if me.rank in (1, 2):
            signal.raise_signal(signal.SIGSTOP if me.rank == 1 else signal.SIGKILL)
        if me.rank == 0:
            wait_until(lambda: is_stopped(pids[1]))
            time.sleep(1)
            return [rank["state"] for rank in json.loads(top(pids[0], "--json"))["ranks"]]

    assert run(body, 4, dies=[1, 2]).values[0] == ["running", "silent", "gone", "running"]


def test_a_launcher_whose_first_rank_is_frozen(run):
    def body(me):
        pids = all_pids(me)
        me.meet()
        if os.getpid() == min(pids):
            wait_until(lambda: (me.folder / "seen").exists())
            return None
        os.kill(min(pids), signal.SIGSTOP)
        wait_until(lambda: is_stopped(min(pids)))
        view = json.loads(top(os.getppid(), "--json"))
        (me.folder / "seen").touch()
        os.kill(min(pids), signal.SIGCONT)
        return sorted(rank["state"] for rank in view["ranks"])

    assert ["running", "silent"] in run(body).values


def test_a_data_loader_that_a_fork_server_has_started(run):
    def body(me):
        command = ["sh", "-c", "sh -c 'echo $$; exec cat'; true"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
            assert "2 ranks" in top(int(server.stdout.readline()))

    run(body)


def test_a_terminal_is_kept_up_to_date_through_the_launcher(run):
    def body(me):
        for _ in range(20):
            dist.all_reduce(torch.ones(1))
        if me.rank == 1:
            return None
        ours, theirs = pty.openpty()
        command = [sys.executable, "-m", "ucc_safe", "top", "--pid", str(os.getppid())]
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        process, shown = subprocess.Popen(command, stdout=theirs), b""
        while shown.count(b"2 ranks on 1 host") < 2:
            shown += os.read(ours, 4096)
        process.send_signal(signal.SIGINT)
        return process.wait()

    assert run(body).values[0] == 128 + signal.SIGINT


@pytest.mark.skipif(os.geteuid() != 0, reason="needs to become another user")
def test_another_user_gets_nothing(run):
    def body(me):
        (name,) = client._sockets_of(os.getpid())
        if (child := os.fork()) == 0:
            os.setuid(65534)
            with socket.socket(socket.AF_UNIX) as connection:
                connection.connect("\0" + name[1:])
                os._exit(len(connection.recv(1)))
        assert os.waitpid(child, 0)[1] == 0

    run(body)


def test_a_process_without_a_job(capsys):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        assert cli.main(["top", "--pid", str(process.pid)]) == 2
    assert cli.main(["top", "--pid", str(process.pid)]) == 2
    assert re.search("is in no ucc_safe job.*\n.*there is no process", capsys.readouterr().err)


@pytest.mark.parametrize("places", [2, 1000])
def test_a_thousand_ranks_fit_one_screen(places):
    ranks = [
        {
            "rank": rank,
            "host": f"node{rank // 8}\x1b[2J",
            "pid": 7,
            "state": "running" if rank == 617 else "waiting",
            "call": f'all_reduce (call {rank}) of group "tp"',
            "stack": f'File "/a/train.py", line {rank % places} in step\n' * 9,
            "calls_per_second": 1e5,
            "bytes_per_second": 0,
            "waited_seconds": 3,
        }
        for rank in range(1000)
    ]
    view = {"job": "j", "ranks": ranks, "waiting_for": [617], "cycles": [], "slow": []}
    lines = screen.draw(view, 80, 24).splitlines()
    assert len(lines) < 24 and max(map(len, lines)) <= 80 and "\x1b" not in "".join(lines)
    assert lines[4].startswith("617 ")
    assert "0,2,4,6,8,... (500)" in lines[8] if places == 2 else "other places" in lines[-1]
