"""After a failure, what is read from a GPU is right, or reading it fails."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import cudasim
import ucc_safe
from gpu import (
    GPUS,
    HOST_MEMORY,
    KEEP_GPU,
    LARGE,
    backend,
    blank,
    check_sum,
    data,
    exchange,
    expect,
    keep_stream_busy,
    needs_gpu,
    own,
    simulated,
    total,
)
from mishaps import die, wait_until

pytestmark = needs_gpu


def stall_in_allreduce(group=None):
    """Makes the call, but its GPU does not get there."""
    x = own()
    keep_stream_busy(60)
    dist.all_reduce(x, group=group)


def die_in_allreduce(me, group=None):
    stall_in_allreduce(group)
    time.sleep(0.3)
    die(me)


def assert_unreadable(tensor):
    with pytest.raises(RuntimeError, match="device-side assert"):
        tensor.cpu()


def has_ended(pid):
    """The ranks are reaped only after the test."""
    with open(f"/proc/{pid}/stat") as status:
        return status.read().rpartition(") ")[2].startswith("Z")


@pytest.mark.parametrize("env", [{}, HOST_MEMORY], ids=["nccl", "host memory"])
@pytest.mark.parametrize("odd", ["size", "device", "splits"])
def test_mismatch_in_a_new_kind_of_call_leaves_the_gpu_usable(on_gpus, env, odd):
    def body(me):
        x = own(99)
        if me.rank == 1:
            x = {"size": own(300), "device": data(1, 99), "splits": x}[odd]
        with pytest.raises(ucc_safe.MismatchError) as caught:
            if odd == "splits":
                dist.all_to_all_single(x, own(99), [0, 33, 66] if me.rank == 1 else [33] * 3)
            else:
                dist.all_reduce(x)
        assert caught.value.ranks == [1]
        time.sleep(0.7)
        expect(x, data(me.rank, len(x)))

    assert not any("stopped" in output for output in on_gpus(body, 3, env=env).outputs)


FAULTS = {
    "killed before the call": (die, "PeerError", [2]),
    "killed in the call": (die_in_allreduce, "PeerError", [2]),
    "mismatch": (lambda me: dist.all_reduce(own(1000), async_op=True), "MismatchError", [2]),
    "never calls": (lambda me: None, "CollectiveTimeoutError", [2]),
    "its GPU is stuck": (lambda me: stall_in_allreduce(), "CollectiveTimeoutError", [0, 1, 2]),
    "aborts": (lambda me: (time.sleep(0.3), backend().abort()), "AbortedError", [2]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_unfinished_result_cannot_be_read_and_the_cause_is_named(on_gpus, tmp_path, fault):
    commit, kind, ranks = FAULTS[fault]

    def body(me):
        other = dist.new_group([0, 1])
        if me.rank < 2:
            check_sum(other)
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2))
        x = own()
        me.meet()
        if me.rank == 2:
            time.sleep(0.1)
            with contextlib.suppress(ucc_safe.MismatchError):
                commit(me)
            return
        work = dist.all_reduce(x, async_op=True)
        work.wait()
        assert_unreadable(x)
        later = [lambda: dist.all_reduce(x), lambda: dist.all_reduce(x, group=other), dist.barrier]
        for call in [work.wait, work.is_completed, *later, lambda: work.get_future().wait()]:
            with pytest.raises(getattr(ucc_safe, kind)) as caught:
                call()
            assert caught.value.ranks == ranks
        dist.destroy_process_group()

    def start(me):
        os.environ["TORCHELASTIC_ERROR_FILE"] = str(tmp_path / f"error{me.rank}")
        me.init(60)
        check_sum()
        body(me)

    env = {"UCC_SAFE_REPORT_DIR": str(tmp_path / "reports")}
    outputs = on_gpus(start, 3, init=False, dies=[2], env=env).outputs
    for rank in range(2):
        assert f"error: {kind}: " in outputs[rank] and " is stopped" in outputs[rank]
        [report] = (tmp_path / "reports").glob(f"rank-{rank}-*.json")
        cause = json.loads(report.read_text())["failure"]
        assert (cause["kind"], cause["ranks"]) == (kind, ranks)
        assert "rank" in json.loads((tmp_path / f"error{rank}").read_text())["message"]["message"]


def test_lost_rank_leaves_an_idle_gpu_usable(on_gpus):
    def body(me):
        pair = dist.new_group([0, 1])
        if me.rank == 2:
            die(me)
        while not ucc_safe.status()["error"]:
            time.sleep(0.01)
        time.sleep(0.1)
        with pytest.raises(ucc_safe.PeerError, match="rank 2"):
            check_sum()
        check_sum(pair)
        assert ucc_safe.shrink() == [0, 1]
        check_sum()

    on_gpus(body, 3, dies=[2])


def test_async_call_raises_a_failure_that_is_known_when_it_is_made(on_gpus):
    def body(me):
        for _ in range(2):
            with pytest.raises(ucc_safe.MismatchError):
                dist.all_reduce(own(100 + 900 * me.rank), async_op=True)
            time.sleep(0.1)

    on_gpus(body)


def test_recv_raises_while_the_watchdog_still_waits_for_an_earlier_kernel(on_gpus):
    def body(me):
        exchange()
        x, y = own(), blank()
        keep_stream_busy(1.5)
        dist.all_reduce(x)
        with pytest.raises(ucc_safe.MismatchError):
            dist.all_reduce(torch.ones(1 + me.rank))
        time.sleep(0.1)
        with pytest.raises(ucc_safe.MismatchError):
            dist.irecv(y, 1 - me.rank)
        expect(x, total())

    on_gpus(body)


def test_destroying_a_group_with_an_unmatched_recv_harms_no_other(on_gpus):
    def body(me):
        other = dist.new_group()
        check_sum(other)
        if me.rank == 0:
            other.set_timeout(timedelta(seconds=3))  # destroy_process_group() waits for so long.
            dist.irecv(blank(), 1, other)
            dist.all_reduce(x := own())
            dist.destroy_process_group(other)
            (me.folder / "destroyed").touch()
        else:
            wait_until((me.folder / "destroyed").exists)
            dist.all_reduce(x := own())
        expect(x, total())

    on_gpus(body)


def test_aborting_one_group_stops_the_gpu_if_another_has_unfinished_calls(on_gpus):
    def body(me):
        other = dist.new_group()
        check_sum(other)
        if me.rank == 0:
            x, y = own(), own()
            dist.all_reduce(y, group=other)
            dist.all_reduce(x)
            backend(other).abort()
            assert_unreadable(x)

    on_gpus(body)


@pytest.mark.parametrize("connected", [False, True])
def test_message_of_another_size_is_never_read(on_gpus, connected):
    def body(me):
        if connected:
            exchange()
        x = own(8 + me.rank)
        me.meet()
        time.sleep(0.3 * (1 - me.rank))
        with pytest.raises(ucc_safe.MismatchError, match="send of 8"):
            dist.recv(x, 0) if me.rank else dist.send(x, 1)
            dist.barrier()
        if me.rank == 1:
            with pytest.raises(RuntimeError, match="device-side assert"):
                torch.cuda.synchronize()

    on_gpus(body)


def test_async_call_through_host_memory_leaves_no_garbage(on_gpus):
    def body(me):
        if me.rank == 1:
            wait_until((me.folder / "called").exists)
            die(me)
        x = own()
        dist.all_reduce(x, async_op=True).wait()
        (me.folder / "called").touch()
        assert_unreadable(x)

    on_gpus(body, env=HOST_MEMORY, dies=[1])


def test_blocking_call_through_host_memory_fails_as_on_the_cpu(on_gpus):
    def body(me):
        if me.rank == 1:
            time.sleep(0.2)
            die(me)
        with pytest.raises(ucc_safe.PeerError, match="rank 1"):
            dist.all_reduce(x := own())
        time.sleep(0.7)
        expect(x, data(0))

    on_gpus(body, env=HOST_MEMORY, dies=[1])


@simulated
def test_error_of_nccl_is_named_on_all_ranks(on_gpus):
    def body(me):
        x = own()
        if me.rank == 0:
            keep_stream_busy(60)
        dist.all_reduce(x)
        if me.rank == 1:
            cudasim.set_nccl_error()
        assert_unreadable(x)
        with pytest.raises(ucc_safe.Error, match=r"cuda:\d failed on rank 1: NCCL"):
            dist.barrier()

    on_gpus(body)


@simulated
def test_process_ends_if_the_assert_has_no_effect(on_gpus):
    def body(me):
        pair = dist.new_group([1, 2])
        if me.rank == 0:
            wait_until((me.folder / "pid").exists)
            while not has_ended((me.folder / "pid").resolve().name):
                time.sleep(0.05)
            return (me.folder / "read").exists()
        check_sum(pair)
        if me.rank == 2:
            die_in_allreduce(me, pair)
        (me.folder / str(os.getpid())).touch()
        (me.folder / "pid").symlink_to(str(os.getpid()))
        dist.all_reduce(x := own(), group=pair)
        x.cpu()
        (me.folder / "read").touch()

    outcome = on_gpus(body, 3, dies=[1, 2], env={"CUDASIM_ASSERT_STALLS": "1"})
    assert outcome.values[0] is False
    assert "rank 2" in outcome.outputs[1] and "ending the process" in outcome.outputs[1]


def test_abort_frees_its_own_gpu_and_passes_no_garbage_to_the_others(on_gpus):
    def body(me):
        x = own()
        if me.rank == 2:
            stall_in_allreduce()
            return
        dist.all_reduce(x)
        if me.rank == 1:
            return assert_unreadable(x)
        time.sleep(0.3)
        dist.distributed_c10d._abort_process_group()
        torch.cuda.synchronize()
        expect(blank(), torch.full((8,), -1.0))

    on_gpus(body, 3)


def test_ctrl_c_ends_a_read_that_waits_for_a_peer(on_gpus):
    def body(me):
        if me.rank == 0:
            dist.all_reduce(x := own())
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            with pytest.raises(KeyboardInterrupt):
                try:
                    x.cpu()
                finally:
                    time.sleep(1)

    on_gpus(body)


@pytest.mark.parametrize("reads", [False, True])
def test_keeping_the_gpu_lets_the_survivors_shrink(on_gpus, reads):
    def body(me):
        if me.rank == 2:
            die_in_allreduce(me)
        results = []
        with pytest.raises(ucc_safe.PeerError, match="rank 2") as caught:
            dist.all_reduce(x := own())
            results.append(x.cpu()) if reads else dist.barrier()
        assert caught.value.ranks == [2] and results == []
        assert ucc_safe.shrink() == [0, 1]
        check_sum()
        exchange()

    outputs = on_gpus(body, 3, dies=[2], env=KEEP_GPU).outputs
    assert "all_reduce (call 2)" in outputs[0] and "undefined" in outputs[0]


def test_keeping_the_gpu_raises_a_mismatch_in_its_call(on_gpus):
    def body(me):
        with pytest.raises(ucc_safe.MismatchError):
            dist.all_reduce(own(8 + me.rank))
        assert ucc_safe.shrink() == [0, 1]
        check_sum()

    on_gpus(body, env=KEEP_GPU)


@pytest.mark.parametrize("sends", [False, True])
def test_destroying_the_group_lets_launched_calls_finish(on_gpus, sends):
    def body(me):
        exchange()
        x, y = own(), own(LARGE)
        time.sleep(me.rank * 6)  # longer than a call that nobody waits for is given
        dist.all_reduce(x, async_op=True)
        if sends:
            dist.recv(y, 0) if me.rank else dist.send(y, 1)
        wanted = total()
        dist.destroy_process_group()
        torch.cuda.synchronize()
        expect(x, wanted)
        expect(y, data(0 if sends else me.rank, LARGE))

    assert not any("ucc_safe" in output for output in on_gpus(body).outputs)


EXITING_RANK = """
import sys, time, torch, torch.distributed as dist
rank = int(sys.argv[1])
torch.cuda.set_device(rank % torch.cuda.device_count())
dist.init_process_group("ucc_safe", f"file://{sys.argv[2]}/store", rank=rank, world_size=2)
x = torch.ones(1).cuda()
dist.all_reduce(x)
time.sleep(rank)
dist.all_reduce(x, async_op=True)
dist.all_reduce(x)
if rank == 1:
    print(x.item())
"""


def test_a_rank_that_exits_with_calls_in_flight_finishes_them(tmp_path):
    def start(rank):
        shared = {"NCCL_HOSTID": rank, "NCCL_SOCKET_IFNAME": "lo"} if GPUS < 2 else {}
        command = [sys.executable, "-c", EXITING_RANK, rank, tmp_path]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, env=os.environ | shared, **pipes)

    ranks = [start(rank) for rank in "01"]
    try:
        assert [rank.communicate(timeout=80)[0] for rank in ranks] == ["", "8.0\n"]
        assert [rank.returncode for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
