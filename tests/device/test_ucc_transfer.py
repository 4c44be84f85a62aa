"""UCC on a device's memory. It cannot run on the simulated GPUs, so these use a fake device."""

import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import device
import ucc_safe
from device_programs import assert_same, down, every_collective, overlapping_coalesced_calls
from ucc_safe import _backend


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return device.build(tmp_path_factory.mktemp("device"))


@pytest.fixture
def on_device(run, library):
    """Calls body(me, controls) on each rank. `no_ucc` says why a rank lacks UCC."""

    def on_device(body, size=2, no_ucc=lambda me: "", **options):
        def start(me):
            controls = device.install(library, no_ucc(me))
            me.init()
            return body(me, controls)

        return run(start, size, init=False, **options)

    return on_device


def up(values):
    return torch.as_tensor(values).to(device.NAME)


def check_sum(me, group=None):
    dist.all_reduce(x := up([1.0]), group=group)
    assert down(x).item() == me.size


def engines():
    return ucc_safe.status()["engines"][device.NAME]


@pytest.mark.parametrize(("size", "named"), [(3, "shm,ucc"), (2, "ucc")])
def test_every_call_gives_what_it_gives_on_the_cpu(on_device, size, named):
    def body(me, controls):
        for strided in [False, True]:
            assert_same(every_collective, me, up, strided)
        assert_same(overlapping_coalesced_calls, me, up)
        assert engines() == named.split(",")[::-1]
        assert ucc_safe.status()["calls"]["ucc on fake"] > 60

    on_device(body, size, engine=named)


def test_large_tensor_is_reduced_in_pieces_and_rounds_once(on_device):
    def body(me, controls):
        count = 17 * 2**20 + 1
        halves = [
            torch.rand(count, generator=torch.manual_seed(rank)).bfloat16() for rank in range(3)
        ]
        x = up(halves[me.rank])
        dist.all_reduce(x)
        assert down(x).equal(sum(half.float() for half in halves).bfloat16())

    on_device(body, 3)


@pytest.mark.parametrize("async_op", [False, True])
def test_transfer_is_ordered_on_the_stream(on_device, async_op):
    def body(me, controls):
        check_sum(me)
        x = up([0.0] * 4)
        controls.slow_down_copies(50)
        x.copy_(torch.ones(4), non_blocking=True)
        dist.all_reduce(x[::2], async_op=async_op)
        assert down(x).tolist() == [2.0, 1.0, 2.0, 1.0]

    on_device(body)


def test_a_long_transfer_that_moves_does_not_time_out(on_device):
    def body(me, controls):
        check_sum(me)
        tensors = [up([1.0, 2.0]) for _ in range(30)]
        backend = _backend.find(None)
        backend._set_default_timeout(timedelta(seconds=2))
        controls.slow_down_copies(100)
        backend.allreduce_coalesced(tensors).wait()
        controls.slow_down_copies(0)
        assert [down(x).tolist() for x in tensors] == [[2.0, 4.0]] * 30

    on_device(body)


def test_mismatch_is_found_before_data_moves(on_device):
    def body(me, controls):
        check_sum(me)
        x = up([1.0] * (4 if me.rank == 1 else 3))
        with pytest.raises(ucc_safe.MismatchError) as caught:
            dist.all_reduce(x)
        assert caught.value.ranks == [1] and down(x).eq(1).all()

    on_device(body, 3)


@pytest.mark.parametrize(
    ("flaw", "reason", "warnings"),
    [
        ("nobody has it", "ranks 0 and 1: no plugins", 0),
        ("one lacks it", "rank 1: no plugins", 1),
        ("settings", "rank 1: its settings of UCC", 1),
        ("wrong sum", "ranks 0 and 1: its test collective gave a wrong sum", 1),
    ],
)
def test_host_memory_serves_if_ucc_is_declined(on_device, flaw, reason, warnings):
    def no_ucc(me):
        lacks_it = flaw == "nobody has it" or (flaw == "one lacks it" and me.rank)
        return "no plugins" if lacks_it else ""

    def body(me, controls):
        if flaw == "settings" and me.rank == 1:
            os.environ["UCC_TL_UCP_TUNE"] = "allgather:@ring"
        if flaw == "wrong sum":
            controls.drop_reductions()
        check_sum(me)
        assert engines() == ["shm"]
        assert ucc_safe.status()["declined"]["ucc on fake"].startswith(reason)

    outputs = on_device(body, no_ucc=no_ucc).outputs
    assert outputs[0].count(reason) == len(outputs[0].splitlines()) == warnings and outputs[1] == ""


def test_lost_rank_leaves_nothing_waiting_on_the_device(on_device):
    def body(me, controls):
        check_sum(me)
        x = up([1.0] * 100_000)
        if me.rank == 1:
            source = up([0.0] * 100_000)
            controls.slow_down_copies(60_000)
            x.copy_(source)
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGKILL]).start()
        with pytest.raises(ucc_safe.PeerError, match="rank 1"):
            dist.all_reduce(x)
        assert down(x).eq(1).all()
        dist.destroy_process_group()

    on_device(body, 3, dies=[1])


def test_destroyed_groups_release_their_ucc_contexts(on_device):
    def descriptors():
        return len(os.listdir("/proc/self/fd"))

    def body(me, controls):
        check_sum(me)
        before = descriptors()
        for _ in range(5):
            group = dist.new_group()
            check_sum(me, group)
            dist.destroy_process_group(group)
        while descriptors() > before:
            time.sleep(0.01)

    assert on_device(body, limit=20).outputs == ["", ""]
