"""Checks of the simulation itself: `tests/cudasim/run python -m pytest tests/cudasim`."""

import ctypes
import faulthandler
import inspect
import os
import signal
import threading
import time
from ctypes import byref, c_int, c_size_t, c_uint32, c_uint64, c_void_p

import pytest
import torch
import torch.distributed as dist

import cudasim
from cudasim.calls import (
    ASSERT,
    IN_PROGRESS,
    INVALID_CONTEXT,
    INVALID_USAGE,
    INVALID_VALUE,
    REMOTE_ERROR,
    SYSTEM_ERROR,
    UNHANDLED_CUDA_ERROR,
    WAIT_EQ,
    WAIT_GEQ,
    all_reduce,
    api,
    async_error,
    connected,
    driver_call,
    handle,
    message,
    ones,
    start_communicator,
    start_torch_nccl,
    stays_busy,
)

pytestmark = pytest.mark.skipif(not cudasim.LOADED, reason="runs only under tests/cudasim/run")


def on_ranks(size, **options):
    """Turns body(me, **parameters) into a test that calls it on so many ranks."""

    def decorate(body):
        def test(run, **parameters):
            run(lambda me: body(me, **parameters), size, init=False, limit=30, **options)

        first, *others = inspect.signature(body).parameters.values()
        test.__signature__ = inspect.Signature([first.replace(name="run"), *others])
        return test

    return decorate


@on_ranks(1)
def test_streams_are_ordered_only_by_events(me):
    x, first, second = torch.zeros(4, device="cuda"), torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with cudasim.Hold(first):
        with torch.cuda.stream(first):
            x.fill_(3)
        assert x.tolist() == [0] * 4
        second.wait_stream(first)
        assert stays_busy(second)
    with torch.cuda.stream(second):
        assert x.tolist() == [3] * 4


@on_ranks(1)
def test_host_function_runs_in_order(me):
    ran = threading.Event()
    function = ctypes.CFUNCTYPE(None, c_void_p)(lambda _: ran.set())
    with cudasim.Hold():
        api.cudaLaunchHostFunc(handle(), function, None)
        assert not ran.wait(0.1)
    torch.cuda.synchronize()
    assert ran.is_set()


@on_ranks(1)
def test_word_in_host_memory_gates_a_stream(me):
    for word, bits in ((c_uint32, 32), (c_uint64, 64)):
        wait = driver_call(f"cuStreamWaitValue{bits}")
        write = driver_call(f"cuStreamWriteValue{bits}")
        stream, host, gate = torch.cuda.Stream(), c_void_p(), c_uint64()
        assert driver_call("cuMemHostAlloc")(byref(host), c_size_t(16), 2) == 0
        assert driver_call("cuMemHostGetDevicePointer")(byref(gate), host, 0) == 0
        words = (word * 2).from_address(host.value)
        words[:] = -1, 0  # the comparison is cyclic, so this is below 2
        assert wait(handle(stream), gate, word(2), WAIT_GEQ) == 0
        assert write(handle(stream), c_uint64(gate.value + bits // 8), word(9), 0) == 0
        assert stays_busy(stream) and words[1] == 0
        words[0] = 3
        stream.synchronize()
        assert words[1] == 9
        assert wait(handle(stream), byref(word()), word(0), WAIT_EQ) == INVALID_VALUE


@on_ranks(1)
def test_contexts_open_as_in_cuda(me):
    assert torch.cuda.device_count() == 4 and not cudasim.contexts()
    assert driver_call("cuMemHostAlloc")(byref(c_void_p()), c_size_t(8), 0) == INVALID_CONTEXT
    torch.cuda.set_device(2)
    torch.Event(device="cuda").record()
    assert list(cudasim.contexts()) == [2]
    (thread := threading.Thread(target=torch.cuda.synchronize)).start()  # Its device is 0.
    thread.join()
    assert cudasim.contexts()[0]["tid"] == thread.native_id


@on_ranks(1)
def test_host_cannot_read_device_memory(me):
    x = torch.zeros(4, device="cuda")
    if (child := os.fork()) == 0:
        faulthandler.disable()
        ctypes.string_at(x.data_ptr(), 4)
        os._exit(0)
    assert os.WTERMSIG(os.waitpid(child, 0)[1]) == signal.SIGSEGV


@on_ranks(1)
def test_journal_counts_copies_and_kernels(me):
    journal = cudasim.Journal()
    assert torch.full((5,), 2.0, device="cuda").mul_(4).tolist() == [8] * 5
    torch.cuda._sleep(1000)
    assert journal.bytes_to_host() == 20 and not journal.skipped_kernels()
    torch.zeros(5, device="cuda").sin()
    assert ["sin" in name for name in journal.skipped_kernels()] == [True]


@on_ranks(1, env={"CUDASIM_LOADING_WAITS": "1"})
def test_first_launch_can_wait_for_the_device(me):
    x, other = torch.empty(4, device="cuda"), torch.cuda.Stream()
    cudasim.Hold(other, seconds=0.2)
    x.fill_(1)
    assert other.query()
    with cudasim.Hold(other):
        x.fill_(2)


@on_ranks(2)
def test_abort_frees_a_kernel_and_leaves_its_output(me):
    communicator = connected(me)
    if me.rank == 0:
        assert all_reduce(communicator, x := ones()) == 0
        assert stays_busy()
        api.ncclCommAbort(communicator)
        assert x.tolist() == [1] * 4


@on_ranks(2)
def test_other_sizes_hang(me):
    all_reduce(connected(me), ones(4 + me.rank))
    assert me.rank == 0 or stays_busy()


@on_ranks(2)
def test_nonblocking_start_is_in_progress(me):
    cudasim.delay_next_communicator(0.5 * me.rank)
    communicator, result = start_communicator(me, blocking=False)
    assert result == async_error(communicator) == IN_PROGRESS
    while async_error(communicator) == IN_PROGRESS:
        time.sleep(0.01)
    assert async_error(communicator) == 0


@on_ranks(2)
def test_two_ranks_cannot_share_a_gpu(me):
    assert start_communicator(me, gpu=0)[1] == INVALID_USAGE


@on_ranks(3)
def test_split_orders_ranks_by_key(me):
    child, rank, color = c_void_p(), c_int(), -1 if me.rank == 1 else 5
    assert api.ncclCommSplit(connected(me), color, -me.rank, byref(child), None) == 0
    assert bool(child) == (me.rank != 1)
    if child:
        api.ncclCommUserRank(child, byref(rank))
        all_reduce(child, x := ones())
        assert rank.value == (me.rank == 0) and x.tolist() == [2] * 4


@on_ranks(2)
def test_ranks_with_different_host_ids_share_a_gpu(me):
    os.environ["NCCL_HOSTID"] = f"host{me.rank}"
    connected(me, gpu=0)


# Kernels.

FLOATS = torch.float32, torch.float64, torch.float16, torch.bfloat16
INTEGERS = torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64
OTHERS = torch.bool, torch.complex64, torch.complex128, torch.uint16, torch.float8_e4m3fn
VIEWS = (
    lambda x: x,
    lambda x: x[::2],
    lambda x: x.permute(2, 0, 1),
    lambda x: x[1:, 1::3, ::2],
    lambda x: x.view(-1)[1:],
)


def check_like_cpu(operation, data):
    """Compares every byte, so a write outside the view shows too."""
    journal = cudasim.Journal()
    for view in VIEWS:
        results = []
        for x in (data.clone(), data.cuda()):
            result = operation(view(x)).contiguous()
            results.append([t.cpu().view(torch.uint8).tolist() for t in (x, result)])
        assert results[0] == results[1], data.dtype
    assert not journal.skipped_kernels()


@on_ranks(1)
def test_strided_copies_and_fills(me):
    for dtype in FLOATS + INTEGERS + OTHERS:
        data = torch.arange(120).reshape(4, 5, 6) % (2 if dtype == torch.bool else 97)
        data = (data * (1 + 2j) if dtype.is_complex else data).to(dtype)
        check_like_cpu(lambda x: x, data)
        check_like_cpu(lambda x: x.copy_(x[-1:].clone()), data)
        check_like_cpu(lambda x: x.fill_(3), data)


@on_ranks(1)
def test_products_with_a_number(me):
    for dtype in FLOATS:
        # Reaches from below half's subnormals to beyond its greatest value.
        data = torch.randn(4, 5, 6) * torch.logspace(-9, 6, 120).reshape(4, 5, 6)
        check_like_cpu(lambda x: x.mul_(-1.75), data.to(dtype))
        check_like_cpu(lambda x: x / 4, data.to(dtype))
    for dtype in INTEGERS:
        check_like_cpu(lambda x: x * 3, torch.randint(40, (4, 5, 6), dtype=dtype))


# Aborts.


@pytest.mark.parametrize("third", ["late", "absent"])
@on_ranks(3)
def test_abort_passes_garbage_to_the_other_ranks(me, third):
    communicator, x = connected(me), ones()
    if me.rank < 2:
        all_reduce(communicator, x)
        assert stays_busy()
    me.meet()
    if me.rank == 0:
        api.ncclCommAbort(communicator)
    me.meet()
    if me.rank == 2 and third == "late":
        all_reduce(communicator, x)
    if me.rank == 1 or (me.rank == 2 and third == "late"):
        assert min(x.tolist()) > 3 and async_error(communicator) == 0
        all_reduce(communicator, x)
        assert stays_busy()  # the aborted rank has no kernel for this one


@on_ranks(2)
def test_abort_waits_for_queued_kernels_and_they_pass_garbage_on(me):
    communicator, tensors = connected(me), [ones(), ones()]
    cudasim.Hold(seconds=0.3 if me.rank == 0 else 0)
    for x in tensors:
        all_reduce(communicator, x)
    if me.rank == 0:
        api.ncclCommAbort(communicator)
        assert torch.cuda.current_stream().query()
    else:
        assert all(min(x.tolist()) > 2 for x in tensors)


@pytest.mark.parametrize("sender", [0, 1])
@on_ranks(2)
def test_abort_ends_the_other_half_of_a_message(me, sender):
    communicator, x = connected(me), ones()
    message(communicator, x, sender, me)
    torch.cuda.synchronize()
    if me.rank == 0:
        message(communicator, x, sender, me)
        assert stays_busy()
        api.ncclCommAbort(communicator)
    me.meet()
    if me.rank == 1:
        message(communicator, x, sender, me)
        assert (x.tolist() == [1] * 4) == (sender == 1) and async_error(communicator) == 0


@on_ranks(2)
def test_abort_without_a_kernel_frees_nobody(me):
    communicator = connected(me)
    if me.rank == 0:
        api.ncclCommAbort(communicator)
    me.meet()
    if me.rank == 1:
        all_reduce(communicator, ones())
        assert stays_busy()


# Asserts.


def fail_assert(delay=0.0):
    with torch.cuda.stream(torch.cuda.Stream()):
        false = torch.zeros(1, device="cuda")
        cudasim.Hold(seconds=delay)
        torch._assert_async(false)


@pytest.mark.parametrize("text", [(), ("rank 3 is lost",)])
def test_assert_prints_its_message(run, text):
    def body(me):
        for dtype in (*FLOATS, *INTEGERS, torch.bool):
            torch._assert_async(torch.ones(1, dtype=dtype, device="cuda"), "never")
        torch._assert_async(torch.tensor(1j).cuda(), "never")
        torch.cuda.synchronize()
        torch._assert_async(torch.tensor(-0.0).cuda(), *text)
        return api.cudaDeviceSynchronize()

    outcome = run(body, 1, init=False)
    assert outcome.values == [ASSERT]
    assert f"Assertion `{''.join(text)}` failed." in outcome.outputs[0]


@pytest.mark.parametrize("wait", ["item", "cpu", "device", "stream", "event"])
@on_ranks(1)
def test_assert_wakes_a_blocked_host_and_fails_later_calls(me, wait):
    x, event = ones(1), torch.cuda.Event()
    x.item()
    cudasim.Hold()
    event.record()
    waits = {
        "item": x.item,
        "cpu": x.cpu,
        "device": torch.cuda.synchronize,
        "stream": torch.cuda.current_stream().synchronize,
        "event": event.synchronize,
    }
    fail_assert(delay=0.3)
    for call in (waits[wait], *waits.values(), event.query, event.record, x.zero_):
        with pytest.raises(RuntimeError, match="device-side assert triggered"):
            call()
    assert cudasim.is_poisoned(0) and not cudasim.is_poisoned(1)


@on_ranks(1)
def test_assert_stops_work_behind_a_gate(me):
    gate, host, x = (
        torch.zeros(1, dtype=torch.int32).pin_memory(),
        torch.zeros(4).pin_memory(),
        ones(),
    )
    wait, word = driver_call("cuStreamWaitValue32"), c_uint64(gate.data_ptr())
    assert wait(handle(), word, 1, WAIT_GEQ) == 0
    api.cudaMemcpyAsync(
        c_void_p(host.data_ptr()), c_void_p(x.data_ptr()), c_size_t(16), 2, handle()
    )
    fail_assert(delay=0.1)
    assert api.cudaDeviceSynchronize() == ASSERT
    gate[0] = 1
    time.sleep(0.1)
    assert host.tolist() == [0] * 4 and wait(handle(), word, 1, WAIT_GEQ) == ASSERT


@on_ranks(3)
def test_assert_ends_a_kernel_and_passes_nothing_on(me):
    communicator, x = connected(me), ones()
    if me.rank < 2:
        all_reduce(communicator, x)
    if me.rank == 0:
        fail_assert(delay=0.1)
        assert api.cudaDeviceSynchronize() == ASSERT
        assert all_reduce(communicator, x) == UNHANDLED_CUDA_ERROR
        api.ncclCommAbort(communicator)
    me.meet()
    assert me.rank != 1 or stays_busy()


@on_ranks(1, env={"CUDASIM_ASSERT_STALLS": "1"})
def test_failing_assert_can_stall(me):
    torch._assert_async(ones(1))
    torch.cuda.synchronize()
    torch._assert_async(torch.zeros(1, device="cuda"))
    assert stays_busy() and not cudasim.is_poisoned(0)


# Injected faults.


@on_ranks(2)
def test_start_fails_on_one_rank(me):
    if me.rank == 0:
        cudasim.fail_next_communicator()
    communicator, result = start_communicator(me, blocking=me.rank == 0)
    me.meet()
    time.sleep(0.1)
    assert result == SYSTEM_ERROR if me.rank == 0 else async_error(communicator) == IN_PROGRESS
    api.ncclCommAbort(communicator)
    connected(me)


@on_ranks(2)
def test_one_reduction_is_wrong_on_one_rank(me):
    communicator = connected(me)
    if me.rank == 0:
        cudasim.corrupt_next_reduction()
    for right in (me.rank == 1, True):
        all_reduce(communicator, x := ones())
        assert (x.tolist() == [2] * 4) == right


@on_ranks(2)
def test_error_is_reported_by_existing_communicators(me):
    old = connected(me)
    if me.rank == 0:
        cudasim.set_nccl_error()
    assert async_error(old) == (REMOTE_ERROR if me.rank == 0 else 0)
    assert async_error(connected(me)) == 0


# Graphs.


@pytest.mark.parametrize("async_op", [False, True])
@on_ranks(2)
def test_graph_replays_a_collective(me, async_op):
    start_torch_nccl(me)
    dist.all_reduce(x := ones())
    journal = cudasim.Journal()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        if work := dist.all_reduce(x, async_op=async_op):
            work.wait()
        x.mul_(3)
    assert x.tolist() == [2] * 4
    graph.replay()
    graph.replay()
    dist.all_reduce(x)
    assert x.tolist() == [144] * 4
    assert [launch["captured"] for launch in journal.nccl_launches()] == [True, False]
    del graph
    dist.destroy_process_group()


@on_ranks(2)
def test_graph_replays_batched_messages(me):
    def swap():
        calls = [dist.P2POp(dist.isend, x, 1 - me.rank), dist.P2POp(dist.irecv, y, 1 - me.rank)]
        for work in dist.batch_isend_irecv(calls):
            work.wait()

    start_torch_nccl(me)
    x, y = ones(), ones()
    swap()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        swap()
    for step in (10, 20):
        x.fill_(step + me.rank)
        graph.replay()
        assert y.tolist() == [step + 1 - me.rank] * 4


@on_ranks(1)
def test_branches_of_a_graph_run_side_by_side(me):
    def is_capturing(stream):
        status = c_int()
        assert driver_call("cuStreamIsCapturing")(handle(stream), byref(status)) == 0
        return status.value == 1

    x, side, host = ones(), torch.cuda.Stream(), torch.zeros(4).pin_memory()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        assert torch.cuda.is_current_stream_capturing() and not is_capturing(side)
        side.wait_stream(torch.cuda.current_stream())
        assert is_capturing(side)
        hold = cudasim.Hold(side)
        host.copy_(x, non_blocking=True)
        torch.cuda.current_stream().wait_stream(side)
    assert not is_capturing(side)
    graph.replay()
    while host[-1] == 0:
        time.sleep(0.01)
    assert stays_busy()
    hold.release()
    torch.cuda.synchronize()


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        ("item", "when stream is capturing"),
        ("synchronize", "when stream is capturing"),
        ("query an earlier event", "when stream is capturing"),
        ("query a captured event", "event last recorded in a capturing stream"),
        ("wait for an earlier event", "uncaptured work"),
    ],
)
@on_ranks(1)
def test_mistake_invalidates_a_capture(me, mistake, error):
    x, earlier = ones(1), torch.cuda.current_stream().record_event()
    mistakes = {
        "item": x.item,
        "synchronize": torch.cuda.synchronize,
        "query an earlier event": earlier.query,
        "query a captured event": lambda: torch.cuda.current_stream().record_event().query(),
        "wait for an earlier event": earlier.wait,
    }
    with (
        pytest.raises(RuntimeError, match="previous error during capture"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
        pytest.raises(RuntimeError, match=error),
    ):
        mistakes[mistake]()


@on_ranks(1)
def test_capture_must_join_its_forks(me):
    x, side = ones(), torch.cuda.Stream()
    with pytest.raises(RuntimeError, match="unjoined"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.mul_(2)


@on_ranks(1)
def test_other_thread_may_query_in_a_capture_if_it_relaxes_its_mode(me):
    def query(mode):
        api.cudaThreadExchangeStreamCaptureMode(byref(c_int(mode)))
        results.append(api.cudaEventQuery(c_void_p(event.cuda_event)))

    event, stream, results = torch.cuda.current_stream().record_event(), torch.cuda.Stream(), []
    event.synchronize()
    for mode in (2, 1, 0):  # relaxed, thread-local, global
        assert api.cudaStreamBeginCapture(handle(stream), 0) == 0
        (thread := threading.Thread(target=query, args=[mode])).start()
        thread.join()
        assert (api.cudaStreamEndCapture(handle(stream), byref(c_void_p())) == 0) == (mode != 0)
    assert results[:2] == [0, 0] and results[2] != 0


@on_ranks(1)
def test_abort_waits_until_graphs_are_destroyed(me):
    communicator, x = connected(me), ones()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        all_reduce(communicator, x)
    (thread := threading.Thread(target=api.ncclCommAbort, args=[communicator])).start()
    thread.join(0.1)
    assert thread.is_alive()
    graph.reset()
    thread.join()
