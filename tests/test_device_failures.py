"""Failures, endings and graph capture on a device."""

import os
import signal
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

import ucc_safe
from device.calls import down, routes, up, warm_up
from ranks import check_sum
from ucc_safe import _backend


@routes
@pytest.mark.parametrize("odd", ["size", "device", "splits"])
def test_mismatch_is_found_before_anything_is_launched(on_device, route, odd):
    def body(me, gpu):
        warm_up(me)
        x = up([1.0] * 3)
        if me.rank == 1:
            x = {"size": up([1.0] * 4), "device": torch.ones(3), "splits": x}[odd]
        with pytest.raises(ucc_safe.MismatchError) as caught:
            if odd == "splits":
                dist.all_to_all_single(x, up([2.0] * 3), [0, 1, 2] if me.rank == 1 else [1] * 3)
            else:
                dist.all_reduce(x)
        assert caught.value.ranks == [1]
        assert down(x).eq(1).all()

    on_device(body, 3, route)


def test_lost_rank_frees_the_device_and_reaches_a_caller_that_ran_ahead(on_device):
    def body(me, gpu):
        warm_up(me)
        x = up([1.0])
        if me.rank == 1:
            gpu.close_gate()
        work = dist.all_reduce(x, async_op=True)
        work.wait()
        me.meet()
        if me.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        gpu.synchronize()  # It would hang without the abort.
        assert gpu.journal()[-1] == "abort"
        later = [lambda: dist.all_reduce(x), dist.barrier, lambda: work.get_future().wait()]
        for call in [work.wait, work.is_completed, *later]:
            with pytest.raises(ucc_safe.PeerError, match="rank 1") as caught:
                call()
            assert caught.value.ranks == [1]
        dist.destroy_process_group()

    assert "all_reduce (call 2)" in on_device(body, dies=[1]).outputs[0]


def test_call_that_the_device_never_finishes_reaches_its_timeout(on_device):
    def body(me, gpu):
        warm_up(me)
        x = up([1.0])
        _backend.find(None)._set_default_timeout(timedelta(seconds=1))
        if me.rank == 1:
            gpu.close_gate()
        dist.all_reduce(x)
        if me.rank == 0:
            gpu.synchronize()
            with pytest.raises(ucc_safe.CollectiveTimeoutError, match="launched on fake:0"):
                dist.all_reduce(x)

    on_device(body)


def test_error_of_the_delegate_fails_the_group_on_all_ranks(on_device):
    def body(me, gpu):
        warm_up(me)
        with pytest.raises(ucc_safe.Error, match="nccl failed on rank 1: the link went down"):
            dist.all_reduce(up([1.0]))
            dist.barrier()
        gpu.synchronize()

    on_device(body, stand_in=lambda me: {"flaw": "fails later" if me.rank == 1 else ""})


def test_message_that_the_delegate_rejects_harms_no_other_group(on_device):
    def body(me, gpu):
        other = dist.new_group()
        warm_up(me)
        warm_up(me, other)
        dist.barrier(other)
        me.meet()
        with pytest.raises(ucc_safe.Error, match="the link went down"):
            dist.send(up([1.0]), 1) if me.rank == 0 else dist.recv(up([0.0]), 0)
            dist.barrier()
        warm_up(me, other)

    on_device(body, stand_in=lambda me: {"flaw": "cannot send"})


def test_destroying_the_group_lets_launched_calls_finish(on_device):
    def body(me, gpu):
        warm_up(me)
        x = up([1.0])
        gpu.sleep(1.0 * me.rank)
        dist.all_reduce(x)
        dist.destroy_process_group()
        assert down(x).item() == 2 and "abort" not in gpu.journal()

    assert on_device(body).outputs == ["", ""]


EXITING_RANK = """
import pathlib, sys, types, torch, torch.distributed as dist, device
me = types.SimpleNamespace(rank=int(sys.argv[1]), folder=pathlib.Path(sys.argv[2]))
gpu = device.install(sys.argv[3])
device.use_stand_in(gpu, me)
dist.init_process_group("ucc_safe", f"file://{me.folder}/store", rank=me.rank, world_size=2)
x = torch.ones(1).to(device.NAME)
dist.all_reduce(x)
gpu.sleep(1 - me.rank)
dist.all_reduce(x, async_op=True)
if me.rank == 1:
    dist.all_reduce(x)
    print(x.cpu().item())
else:
    dist.all_reduce(x, async_op=True)
"""


def test_a_rank_that_exits_with_calls_in_flight_finishes_them(library, tmp_path):
    command = [sys.executable, "-c", EXITING_RANK]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    ranks = [
        subprocess.Popen([*command, rank, tmp_path, library], cwd=Path(__file__).parent, **pipes)
        for rank in "01"
    ]
    try:
        assert [rank.communicate(timeout=200)[0] for rank in ranks] == ["", "8.0\n"]
        assert [rank.returncode for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.skipif(not hasattr(torch.Stream, "is_capturing"), reason="this torch cannot tell")
@pytest.mark.parametrize("route", ["nccl", "ucc and nccl"])
def test_graph_capture_goes_straight_to_the_delegate(on_device, route):
    def body(me, gpu):
        x, y, peer = up([1.0, 0.0]), up([0.0, 0.0]), 1 - me.rank
        gpu.begin_capture()
        with pytest.raises(ValueError, match="run one collective"):
            dist.all_reduce(x)
        gpu.end_capture()
        warm_up(me)
        dist.barrier()

        time.sleep(0.3 * me.rank)  # Capturing needs no peer.
        gpu.begin_capture()
        dist.all_reduce(x)
        swap = [dist.P2POp(dist.irecv, y, peer), dist.P2POp(dist.isend, x, peer)]
        for work in dist.batch_isend_irecv(swap):
            work.wait()
        for refused in [dist.barrier, lambda: dist.send(x, peer, tag=1)]:
            with pytest.raises(ValueError, match="cannot be captured"):
                refused()
        gpu.end_capture()
        assert down(x)[0] == 1
        for _ in range(3):
            gpu.replay()
        assert down(x)[0] == down(y)[0] == 8
        warm_up(me)

        dist.barrier()
        me.meet()
        if me.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        gpu.replay()
        gpu.synchronize()
        with pytest.raises(ucc_safe.PeerError, match="rank 1"):
            dist.barrier()

    assert "every captured call" in on_device(body, 2, route, dies=[1]).outputs[0]


def test_bad_arguments_leave_the_group_usable(on_device):
    def body(me, gpu):
        backend = _backend.find(None)
        with pytest.raises(ValueError, match="one tensor is on fake:0 and another on cpu"):
            backend.allreduce_coalesced([up([1.0]), torch.ones(1)])
        with pytest.raises(ValueError, match="holds tensors that overlap each other"):
            backend.allreduce_coalesced([up([1.0])] * 2)
        with pytest.raises(ValueError, match="no engine serves tensors on meta"):
            backend.allreduce([torch.ones(1, device="meta")])
        warm_up(me)
        check_sum()

    on_device(body)


def test_a_new_nccl_group_is_not_split_from_ours(run):
    def body(me):
        dist.group.WORLD.bound_device_id = torch.device("cuda", 0)
        assert distributed_c10d._get_split_source(dist.group.WORLD) is None

    run(body, 1)
