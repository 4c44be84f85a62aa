"""Which threads a job has, and what happens if no more can be started."""

import contextlib
import ctypes
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ucc_safe


def our_threads():
    names = []
    for path in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # it has just ended
            names.append(path.read_text().strip())
    return sorted(name.partition(":")[2] for name in names if name.startswith("ucc_safe:"))


def forbid_threads():
    """No stack of this size can be mapped."""
    libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(128)
    libc.pthread_attr_init(attributes)
    libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(1 << 48))
    assert libc.pthread_setattr_default_np(attributes) == 0
    while "pool" in our_threads():
        time.sleep(0.01)
    with pytest.raises(RuntimeError):
        threading.Thread().start()


@pytest.mark.parametrize(("size", "wanted"), [(1, []), (2, ["drive", "future", "survey", "watch"])])
def test_long_lived_threads_start_with_the_job(run, size, wanted):
    def body(me):
        while "pool" in our_threads():
            time.sleep(0.01)
        assert our_threads() == wanted
        dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()
        assert our_threads() == wanted

    run(body, size, env={"UCC_SAFE_CRASH_HANDLERS": "0"})


def test_calls_and_futures_need_no_new_thread(run):
    def body(me):
        forbid_threads()
        time.sleep(0.1 * me.rank)
        tensors = [torch.ones(count) for count in (1, 100_000, 1)]
        for future in [dist.all_reduce(x, async_op=True).get_future() for x in tensors]:
            assert future.wait()[0].eq(2).all()

    run(body)


def test_group_that_cannot_start_a_thread_is_an_error(run):
    def body(me):
        forbid_threads()
        with pytest.raises(ucc_safe.BootstrapError, match="cannot start the thread"):
            dist.new_group()
        dist.barrier()

    run(body)


def test_call_that_cannot_start_a_thread_is_not_left_behind(run):
    def body(me):
        forbid_threads()
        with pytest.raises(RuntimeError, match="cannot start the thread"):
            dist.group.WORLD.recv([torch.ones(1)], 0, 0)
        started = time.monotonic()
        dist.destroy_process_group()
        assert time.monotonic() - started < 4  # a pending call would be given 5 s

    run(body, 1)
