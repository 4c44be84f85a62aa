"""Device tensors, on a test device whose streams are threads: real UCC, and a stand-in NCCL."""

import os
import random
import signal
import subprocess
import sys
import time
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp, distributed_c10d

import device
import ucc_safe
from ranks import check_sum
from ucc_safe import _backend

routes = pytest.mark.parametrize("route", ["staged", "nccl", "ucc"])


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return device.build(tmp_path_factory.mktemp("device"))


@pytest.fixture
def on_device(run, library):
    """Calls body(me, gpu) on each rank, on a device that has the engines named in `route`.

    `stand_in` gives each rank's options for use_stand_in, and `no_ucc` why it lacks UCC.
    """

    def on_device(
        body,
        size=2,
        route="nccl",
        *,
        stand_in=lambda me: {},
        no_ucc=lambda me: "",
        timeout=30,
        **options,
    ):
        def start(me):
            gpu = device.install(library)
            if "nccl" in route:
                device.use_stand_in(gpu, me, **stand_in(me))
            if "ucc" in route:
                device.use_ucc(no_ucc(me))
            me.init(timeout)
            return body(me, gpu)

        return run(start, size, init=False, **options)

    return on_device


def up(values, dtype=None):
    return torch.as_tensor(values, dtype=dtype).to(device.NAME)


def down(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)


def warm_up(me, group=None):
    x = up([1.0])
    dist.all_reduce(x, group=group)
    assert down(x).item() == me.size


def engines():
    return ucc_safe.status()["engines"][device.NAME]


def every_collective(me, place, strided):
    """Returns all tensors that it has used, inputs included."""
    rank, size, last = me.rank, me.size, me.size - 1
    used = []

    def make(count, dtype=torch.float32):
        values = (torch.arange(2 * count) * (rank + 1) + len(used)) % 5
        used.append(place(values.to(dtype)))
        return used[-1][::2] if strided else used[-1][:count]

    def parts(counts):
        return [make(count) for count in counts]

    uneven = list(range(size))
    for op in [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]:
        for dtype in [torch.bfloat16, torch.int16, torch.int64, torch.bool]:
            dist.all_reduce(make(6, dtype), op)
    for op in [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR, ReduceOp.AVG]:
        dist.all_reduce(make(6, torch.int32), op)
    dist.all_reduce(make(6), ReduceOp.AVG)
    dist.all_reduce(make(0))
    dist.all_reduce(make(6, torch.complex64))
    premul = dist._make_nccl_premul_sum(rank + 0.5)
    dist.all_reduce(make(6), premul)
    dist.reduce(make(6), last, premul)
    dist.reduce_scatter_tensor(make(2), make(2 * size), premul)
    dist.reduce(make(6), last)
    dist.broadcast(make(1, torch.int16), last)
    dist.all_gather_into_tensor(make(3 * size), make(3))
    dist.all_gather(parts([3] * size), make(3))
    dist.all_gather(parts(uneven), make(rank))
    dist.reduce_scatter_tensor(make(3), make(3 * size))
    dist.reduce_scatter(make(rank), parts(uneven))
    dist.gather(make(3), parts([3] * size) if rank == last else None, last)
    dist.scatter(make(3), parts([3] * size) if rank == last else None, last)
    dist.all_to_all_single(make(2 * size), make(2 * size))
    dist.all_to_all_single(make(rank * size), make(sum(uneven)), [rank] * size, uneven)
    dist.all_to_all(parts([rank] * size), parts(uneven))
    with dist._coalescing_manager():
        dist.all_reduce(make(2))
        dist.all_reduce(make(3))

    # Inputs that overlap outputs: at this rank's own place, and elsewhere.
    for at in [rank, 0]:
        whole = make(2 * size)
        dist.all_gather_into_tensor(whole, whole[2 * at : 2 * at + 2])
        whole = make(2 * size)
        dist.reduce_scatter_tensor(whole[2 * at : 2 * at + 2], whole)
    whole = make(2 * size)
    dist.all_to_all_single(whole, whole)

    ahead, behind = (rank + 1) % size, (rank - 1) % size
    if size > 1:
        ring = [dist.P2POp(dist.isend, make(4), ahead), dist.P2POp(dist.irecv, make(4), behind)]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
    dist.barrier()
    return [down(tensor) for tensor in used]


@pytest.mark.parametrize(
    ("route", "size", "expected"),
    [
        ("staged", 3, ["shm"]),
        ("nccl", 3, ["nccl", "shm"]),
        ("ucc", 3, ["ucc", "shm"]),
        ("ucc and nccl", 2, ["ucc", "nccl", "shm"]),
        ("ucc and nccl", 1, ["local"]),
    ],
)
def test_every_call_gives_what_it_gives_on_the_cpu(on_device, route, size, expected):
    def body(me, gpu):
        for strided in [False, True]:
            wanted = every_collective(me, torch.clone, strided)
            torch.testing.assert_close(every_collective(me, up, strided), wanted)
        assert engines() == expected
        calls = ucc_safe.status()["calls"]
        assert (calls.get("nccl", 0) > 60) == (expected[0] == "nccl")
        assert (calls.get("ucc on fake", 0) > 60) == (expected[0] == "ucc")

    on_device(body, size, route)


@pytest.mark.parametrize(
    "env", [{"UCC_SAFE_ENGINES": "ucc"}, {"UCC_SAFE_ENGINES": "nccl,gloo", "UCC_SAFE_CHECKS": "0"}]
)
def test_other_settings(on_device, env):
    def body(me, gpu):
        wanted = every_collective(me, torch.clone, False)
        torch.testing.assert_close(every_collective(me, up, False), wanted)
        assert engines() == env["UCC_SAFE_ENGINES"].split(",")

    on_device(body, route="ucc and nccl", env=env)


def test_ucc_reduces_a_large_tensor_in_pieces_and_rounds_once(on_device):
    def body(me, gpu):
        count = 17 * 2**20 + 1
        halves = [
            torch.rand(count, generator=torch.manual_seed(rank)).bfloat16() for rank in range(3)
        ]
        x = up(halves[me.rank])
        dist.all_reduce(x)
        assert down(x).equal(sum(half.float() for half in halves).bfloat16())

    on_device(body, 3, "ucc")


@pytest.mark.parametrize("size", [1, 2])
def test_sparse(on_device, size):
    def body(me, gpu):
        x = gpu.make_sparse(up([[me.rank + 1, 0]]), up([1.0, 2.0]), [4])
        _backend.find(None).allreduce([x]).wait()
        indices, values = (down(part).tolist() for part in gpu.sparse_parts(x))
        assert (indices, values) == ([list(range(size + 1))], [2.0 * size] + [1.0] * size)

    on_device(body, size)


def sum_is_ordered(me, gpu):
    """The input is written late and the backend is slow, so each missing wait shows."""
    x = up([0.0] * 4)
    gpu.slow_down_backend_copies(200)
    gpu.sleep(0.8)
    x.copy_(torch.ones(4), non_blocking=True)
    dist.all_reduce(x[::2])
    return down(x).tolist() == [2.0, 1.0, 2.0, 1.0]


def future_is_ordered(me, gpu):
    x = up([0.0] * 4)
    gpu.slow_down_backend_copies(200)
    gpu.sleep(0.8)
    x.copy_(torch.ones(4), non_blocking=True)
    future = dist.all_reduce(x[::2], async_op=True).get_future()
    tripled = future.then(lambda done: torch.ops.aten.mul_.Scalar(done.value()[0], 3))
    gpu.set_stream(7)
    return down(tripled.wait()).tolist() == [6.0, 6.0]


def message_is_ordered(me, gpu):
    x = up([0.0] * 4)[::2]
    gpu.slow_down_backend_copies(200)
    me.meet()
    if me.rank == 0:
        gpu.sleep(0.8)
        x.copy_(torch.ones(2), non_blocking=True)
        dist.send(x, 1)
    else:
        dist.recv(x, 0)
    return down(x).tolist() == [1.0, 1.0]


@pytest.mark.parametrize("fault", [None, "drop_backend_waits", "drop_caller_waits"])
@pytest.mark.parametrize(
    ("check", "route"),
    [
        (sum_is_ordered, "staged"),
        (sum_is_ordered, "nccl"),
        (sum_is_ordered, "ucc"),
        (future_is_ordered, "nccl"),
        (message_is_ordered, "staged"),
        (message_is_ordered, "nccl"),
    ],
)
def test_results_are_right_exactly_when_event_waits_work(on_device, check, route, fault):
    def body(me, gpu):
        warm_up(me)
        if fault:
            getattr(gpu, fault)()
        return check(me, gpu)

    assert all(on_device(body, 2, route).values) == (fault is None)


@pytest.mark.parametrize("records", [True, False])
def test_allocator_cannot_reuse_a_tensor_in_flight(on_device, records):
    def body(me, gpu):
        warm_up(me)
        if not records:
            gpu.drop_stream_records()
        x, output = up([1.0] * 6), up([0.0] * 6)
        gpu.slow_down_backend_copies(700)
        work = dist.all_gather_into_tensor(output, x[::2], async_op=True)
        gpu.set_stream(7)
        work.wait()
        del work, x
        gpu.set_stream(0)
        time.sleep(0.1)
        usurper = up([9.0] * 6)
        gpu.set_stream(7)
        return down(output).eq(1).all().item() and down(usurper).eq(9).all().item()

    assert all(on_device(body).values) == records


@routes
def test_async_calls_return_while_the_stream_is_busy_and_keep_their_order(on_device, route):
    def body(me, gpu):
        x, y = up([1.0]), up([0.0])
        gpu.close_gate()
        works = [dist.all_reduce(x, async_op=True) for _ in range(3)]
        works.append(dist.isend(up_later(5.0), 1) if me.rank == 0 else dist.irecv(y, 0))
        time.sleep(0.2)
        assert not any(work.is_completed() for work in works)
        me.meet()
        gpu.open_gate()
        while not all(work.is_completed() for work in works):
            time.sleep(0.001)
        assert (down(x).item(), down(y).item()) == (8, 5 * me.rank)

    def up_later(value):
        return torch.tensor([value]).to(device.NAME, non_blocking=True)

    on_device(body, 2, route)


def test_messages_keep_their_order_and_need_only_their_two_ranks(on_device):
    def body(me, gpu):
        if me.rank == 0:
            first = up([1.0])
            gpu.sleep(0.3)
            for work in [dist.isend(first, 1), dist.isend(torch.tensor([2.0]), 1)]:
                work.wait()
            dist.send(up([3.0]), 1, tag=9)
        elif me.rank == 1:
            got = [up([0.0]) for _ in range(3)]
            tagged = dist.irecv(got[2], 0, tag=9)
            assert dist.recv(got[0]) == dist.recv(got[1], 0) == 0
            tagged.wait()
            assert [down(x).item() for x in got] == [1, 2, 3]

    on_device(body, 3)


def test_messages_take_nccl_after_the_first_collective(on_device):
    def body(me, gpu):
        warm_up(me)
        dist.barrier()
        me.meet()
        peer = 1 - me.rank
        sent = [up([10.0 * me.rank + tag] * (tag + 1)) for tag in range(3)]
        got = [up([0.0] * (tag + 1)) for tag in range(3)]
        # NCCL alone would deadlock on the first two lines, and ignore the tags.
        works = [dist.isend(sent[tag], peer, tag=tag) for tag in range(3)]
        works += [dist.irecv(got[tag], peer if tag else None, tag=tag) for tag in [2, 0, 1]]
        for work in works:
            work.wait()
        assert [down(x).tolist() for x in got] == [
            [10 * peer + tag] * (tag + 1) for tag in range(3)
        ]
        assert ucc_safe.status()["calls"]["nccl"] == 1 + 6

        # With a CPU tensor at either end, it goes through the host.
        x = up([1.0]) if me.rank == 0 else torch.zeros(1)
        dist.send(x, 1) if me.rank == 0 else dist.recv(x, 0)
        x = torch.ops.aten.mul_.Scalar(x, 2 + me.rank)
        dist.recv(x, 1) if me.rank == 0 else dist.send(x, 0)
        assert down(x).item() == 3 and ucc_safe.status()["calls"]["nccl"] == 1 + 6

        with pytest.raises(ucc_safe.MismatchError):
            dist.send(sent[1], 1) if me.rank == 0 else dist.recv(got[2], 0)
        gpu.synchronize()

    on_device(body)


@pytest.mark.parametrize("waiting", [0, 1])
def test_message_does_not_overtake_a_collective_that_is_not_launched(on_device, waiting):
    def body(me, gpu):
        warm_up(me)
        x, y = up([1.0]), up([5.0 * me.rank])
        work = dist.all_reduce(x, async_op=True) if me.rank == waiting else None
        dist.send(y, 0) if me.rank == 1 else dist.recv(y, 1)
        (work or dist.all_reduce(x, async_op=True)).wait()
        assert (down(x).item(), down(y).item()) == (2, 5)
        assert not any(entry.startswith("messages") for entry in gpu.journal())

    on_device(body)


@pytest.mark.parametrize("seed", range(3))
def test_random_messages_among_the_collectives_of_two_groups(on_device, seed):
    """The stand-in gives wrong data, or hangs, if two ranks launch in different orders."""

    def body(me, gpu):
        program, own = random.Random(seed), random.Random(seed * 10 + me.rank)
        groups = [dist.group.WORLD, dist.new_group()]
        for group in groups:
            warm_up(me, group)
        for _ in range(25):
            calls = []
            for tag in range(6):
                group, (source, target) = program.choice(groups), program.sample(range(3), 2)
                x = up([float(tag + me.rank)] * (tag + 1))
                if program.random() < 0.3:
                    calls.append(
                        (partial(dist.all_reduce, x, group=group, async_op=True), x, 3 * tag + 3)
                    )
                elif me.rank in (source, target):
                    call, peer = (dist.isend, target) if me.rank == source else (dist.irecv, source)
                    message = (partial(call, x, peer, group, tag), x, tag + source)
                    calls.insert(own.randint(0, len(calls)), message)
            works = []
            for call, _, _ in calls:
                time.sleep(own.choice([0, 0, 0.002]))
                works.append(call())
            for work, (_, x, wanted) in zip(works, calls, strict=True):
                work.wait()
                assert down(x).eq(wanted).all()
        return sum(entry.startswith("messages") for entry in gpu.journal())

    assert all(on_device(body, 3).values)


def test_future_of_a_batch_orders_the_stream(on_device):
    def body(me, gpu):
        x, y = up([me.rank + 1.0]), up([0.0])
        gpu.slow_down_backend_copies(200)
        backend = dist.group.WORLD
        backend._start_coalescing(x.device)
        dist.isend(x, 1 - me.rank)
        dist.irecv(y, 1 - me.rank)
        future = backend._end_coalescing(x.device).get_future()
        gpu.set_stream(7)
        future.wait()
        assert down(y).item() == 2 - me.rank

    on_device(body)


def test_caller_runs_ahead_of_the_device_until_a_barrier(on_device):
    def body(me, gpu):
        warm_up(me)
        x = up([1.0])
        gpu.close_gate()
        for _ in range(5):
            dist.all_reduce(x)
        barrier = dist.barrier(async_op=True)
        time.sleep(0.2)
        assert not barrier.is_completed()
        me.meet()
        gpu.open_gate()
        barrier.wait()
        assert down(x).item() == 32
        dist.destroy_process_group()
        assert gpu.journal()[-1] == "shutdown"

    assert on_device(body).outputs == ["", ""]


def test_launches_keep_the_callers_order_across_groups(on_device):
    def body(me, gpu):
        other = dist.new_group()
        warm_up(me)
        warm_up(me, other)
        if me.rank == 0:
            first = dist.all_reduce(up([1.0] * 11), async_op=True)
            second = dist.all_reduce(up([1.0] * 22), group=other, async_op=True)
        else:  # So that rank 0's second call is cleared long before its first.
            second = dist.all_reduce(up([1.0] * 22), group=other, async_op=True)
            time.sleep(0.5)
            first = dist.all_reduce(up([1.0] * 11), async_op=True)
        first.wait()
        second.wait()
        return gpu.journal()[-2:]

    assert on_device(body).values[0] == ["reduce 11", "reduce 22"]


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
