"""Which engine serves a device, and how ranks agree on it."""

import os
import signal
import time
from pathlib import Path

import pytest
import torch.distributed as dist
from torch.distributed import ReduceOp

import ucc_safe
from device.calls import down, engines, up, warm_up
from ranks import check_sum


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"flaw": "missing"}, "rank 1: this torch was built without NCCL"),
        ({"flaw": "cannot be made"}, "rank 1: RuntimeError: the driver is too old"),
        ({"flaw": "wrong sum"}, "rank 1: its test collective gave a wrong sum"),
        ({"identity": "card 0"}, "rank 1: it shares its device with rank 0"),
    ],
)
def test_one_rank_declines_and_all_stage(on_device, options, reason):
    def body(me, gpu):
        warm_up(me)
        warm_up(me)
        assert engines() == ["shm"]
        assert ucc_safe.status()["declined"] == {"nccl": reason}

    outputs = on_device(body, stand_in=lambda me: options if me.rank == 1 else {}).outputs
    assert outputs[0].count(reason) == 1 and outputs[1] == ""


@pytest.mark.parametrize(
    ("flaw", "reason", "warnings"),
    [
        ("nobody has it", "ranks 0 and 1: no plugins", 0),
        ("one lacks it", "rank 1: no plugins", 1),
        ("settings", "rank 1: its settings of UCC", 1),
        ("wrong sum", "ranks 0 and 1: its test collective gave a wrong sum", 1),
    ],
)
def test_nccl_serves_if_ucc_is_declined(on_device, flaw, reason, warnings):
    def no_ucc(me):
        return (
            "no plugins" if flaw == "nobody has it" or (flaw == "one lacks it" and me.rank) else ""
        )

    def body(me, gpu):
        if flaw == "settings" and me.rank == 1:
            os.environ["UCC_TL_UCP_TUNE"] = "allgather:@ring"
        if flaw == "wrong sum":
            gpu.drop_reductions()
        warm_up(me)
        assert engines() == ["nccl", "shm"]
        assert ucc_safe.status()["declined"]["ucc on fake"].startswith(reason)

    outputs = on_device(body, 2, "ucc and nccl", no_ucc=no_ucc).outputs
    assert outputs[0].count(reason) == len(outputs[0].splitlines()) == warnings and outputs[1] == ""


def test_nccl_can_be_put_first(on_device):
    def body(me, gpu):
        warm_up(me)
        assert engines() == ["nccl", "shm"]
        assert "libucc.so" not in Path("/proc/self/maps").read_text()

    on_device(body, 2, "ucc and nccl", engine="shm,nccl,ucc,gloo")


def test_lost_rank_leaves_nothing_waiting_on_a_device_that_ucc_serves(on_device):
    def body(me, gpu):
        warm_up(me)
        x = up([1.0] * 100_000)
        if me.rank == 1:
            gpu.close_gate()
        work = dist.all_reduce(x, async_op=True)
        time.sleep(0.2)
        me.meet()
        if me.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(ucc_safe.PeerError, match="rank 1"):
            work.wait()
        assert down(x).eq(1).all()
        dist.destroy_process_group()

    on_device(body, 3, "ucc", dies=[1])


def test_destroyed_groups_release_their_ucc_contexts(on_device):
    def descriptors():
        return len(os.listdir("/proc/self/fd"))

    def body(me, gpu):
        warm_up(me)
        before = descriptors()
        for _ in range(5):
            group = dist.new_group()
            warm_up(me, group)
            dist.destroy_process_group(group)
        while descriptors() > before:
            time.sleep(0.01)

    assert on_device(body, 2, "ucc", limit=20).outputs == ["", ""]


def test_only_named_engines_carry_tensors(on_device):
    def only_nccl(me, gpu):
        warm_up(me)
        dist.barrier()
        assert engines() == ["nccl"]
        with pytest.raises(ValueError, match="no engine for CPU tensors"):
            check_sum()
        with pytest.raises(ValueError, match="must go through host memory"):
            dist.all_reduce(up([1]), ReduceOp.BXOR)
        warm_up(me)

    def no_nccl(me, gpu):
        warm_up(me)
        assert engines() == ["gloo"] and gpu.journal() == []

    def nothing_left(me, gpu):
        with pytest.raises(ucc_safe.BootstrapError, match="ranks 0 and 1: no route to the switch"):
            warm_up(me)

    on_device(only_nccl, engine="nccl")
    on_device(no_nccl, engine="gloo")
    on_device(nothing_left, engine="nccl", stand_in=lambda me: {"flaw": "cannot connect"})
