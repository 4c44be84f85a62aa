"""Descriptors, threads and memory."""

import ctypes
import os
import re
import time
from pathlib import Path

import torch
import torch.distributed as dist

from ranks import check_sum
from reference import all_gather_single, reduce_scatter_single

MIB = 2**20


def memory(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def usage():
    ctypes.CDLL(None).malloc_trim(0)
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "mappings": len(Path("/proc/self/maps").read_text().splitlines()),
        "bytes": memory("VmRSS"),
    }


def assert_settles(before, **allowed):
    """Engines are released in the background, some time after all members have left."""
    deadline = time.monotonic() + 10
    while True:
        growth = {name: value - before[name] for name, value in usage().items()}
        if all(growth[name] <= most for name, most in allowed.items()):
            return
        assert time.monotonic() < deadline, growth
        time.sleep(0.05)


def use(group, count=70_000):
    check_sum(group, count)
    dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future().wait()
    peer = 1 - dist.get_rank()
    send = dist.isend(torch.ones(count), peer, group)
    dist.recv(torch.zeros(count), peer, group)
    send.wait()


def test_a_hundred_live_groups(run, engine):
    def body(me):
        before = usage()
        groups = [dist.new_group() for _ in range(100)]
        for group in groups:
            use(group)
        assert usage()["descriptors"] < 1024
        # Each of Gloo's groups has threads of its own.
        threads = {} if engine == "gloo" else {"threads": 8}
        assert_settles(before, bytes=800_000_000, **threads)
        me.meet()

    run(body, engine=engine, limit=180)


def test_making_and_destroying_groups_leaks_nothing(run, engine):
    def cycle(times):
        for _ in range(times):
            use(group := dist.new_group())
            dist.destroy_process_group(group)

    def body(me):
        cycle(3)
        before = usage()
        cycle(30)
        assert_settles(before, descriptors=2, threads=2, mappings=25, bytes=12 * MIB)
        me.meet()

    run(body, engine=engine, limit=120)


def test_init_and_destroy_leak_nothing(run, engine):
    def body(me):
        for attempt in range(13):
            if attempt == 3:
                before = usage()
            me.init(init_method=f"file://{me.folder}/store{attempt}")
            use(dist.group.WORLD)
            dist.destroy_process_group()
        assert_settles(before, descriptors=2, threads=2, mappings=25, bytes=12 * MIB)
        me.meet()

    run(body, engine=engine, init=False, limit=120)


def test_ever_new_sizes_leak_nothing(run, engine):
    def body(me):
        use(dist.group.WORLD, 200_000)
        before = usage()
        for count in range(1, 200_000, 997):
            use(dist.group.WORLD, count)
        assert_settles(before, descriptors=0, threads=2, bytes=12 * MIB)
        me.meet()

    run(body, engine=engine, limit=120)


def test_scratch_memory_is_bounded(run, engine):
    def body(me):
        whole = torch.ones(3, 16 * MIB, dtype=torch.bfloat16)
        other = torch.ones_like(whole)
        before = memory("VmRSS")
        dist.all_reduce(whole)
        dist.reduce(whole, 1)
        dist.broadcast(whole, 1)
        reduce_scatter_single(other[0], whole)
        all_gather_single(whole, other[0])
        dist.all_to_all_single(other, whole)
        if me.rank < 2:
            dist.recv(other, 0) if me.rank else dist.send(whole, 1)
        peak = memory("VmHWM") - before
        assert whole.min() == whole.max() == 27 and (me.rank == 2 or other.min() == 27)
        return peak

    assert max(run(body, 3, engine=engine, limit=120).values) < 64 * MIB


def test_no_file_is_made_in_dev_shm(run, engine):
    """A kill at the wrong moment would leave it behind."""

    def body(me):
        check_sum(count=100_000)
        assert "/dev/shm/" not in Path("/proc/self/maps").read_text()

    run(body, engine=engine)
