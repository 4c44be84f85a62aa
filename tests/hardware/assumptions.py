"""Tries what the failure protocol assumes of CUDA and NCCL, with plain torch and no ucc_safe.

Each experiment prints one line. "ok" and "FAILED" judge an assumption. "seen" gives an answer that
the protocol can live with either way.
"""

import argparse
import ctypes
import multiprocessing.connection
import os
import statistics
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore, Store

_EXPERIMENT_SECONDS = 30
_PATIENCE_SECONDS = 3
_SETTLING_SECONDS = 0.5
_QUEUED = 200  # Few enough to fit into a stream's queue behind a closed gate.


@dataclass
class Rank:
    rank: int
    size: int
    store: Store
    patience: float

    def join(self) -> None:
        dist.init_process_group("nccl", store=self.store, rank=self.rank, world_size=self.size)


@dataclass(frozen=True)
class Experiment:
    """Each rank runs `body`. One of them returns the line's verdict and text, which ends all."""

    title: str
    size: int
    body: Callable[[Rank], tuple[str, str] | None]
    environment: dict[str, str] = field(default_factory=dict)


class Gate:
    """Makes the current stream wait until a counter in pinned memory reaches a number."""

    def __init__(self) -> None:
        self._memory = torch.zeros(1, dtype=torch.int32).pin_memory()
        self.counter = ctypes.c_uint32.from_address(self._memory.data_ptr())
        self._stream = torch.cuda.current_stream().cuda_stream
        self._wait = ctypes.CDLL("libcuda.so.1").cuStreamWaitValue32_v2
        self._wait.argtypes = [ctypes.c_void_p, ctypes.c_uint64, ctypes.c_uint32, ctypes.c_uint]

    def enqueue(self, number: int) -> None:
        if status := self._wait(self._stream, ctypes.addressof(self.counter), number, 0):
            raise RuntimeError(f"cuStreamWaitValue32 returned {status}")


def in_background(action: Callable[[], Any]) -> Future[Any]:
    """For a call that may never return."""
    future: Future[Any] = Future()
    device = torch.cuda.current_device()

    def run() -> None:
        try:
            torch.cuda.set_device(device)
            future.set_result(action())
        except RuntimeError as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def assert_ends_work(me: Rank, *, gated: bool, may_queue: bool) -> tuple[str, str] | None:
    me.join()
    data = torch.ones(1024).cuda()
    dist.all_reduce(data)
    torch.cuda.synchronize()
    if me.rank != 0:
        return None
    true, false = torch.tensor(True).cuda(), torch.tensor(False).cuda()
    spare, gate = torch.cuda.Stream(priority=-1), Gate()

    def fire(condition: torch.Tensor) -> None:
        with torch.cuda.stream(spare):
            torch._assert_async(condition)

    fire(true)  # Loading the kernel later could wait for the device.
    torch.cuda.synchronize()
    if gated:
        gate.enqueue(1)
    dist.all_reduce(data)  # The other rank never makes this call.
    copy = in_background(data.cpu)
    if wait([copy], _SETTLING_SECONDS).done:
        return "FAILED", f".cpu() ended before the assert, with {copy.exception() or 'data'}"
    started = time.perf_counter()
    launch = in_background(partial(fire, false))
    if not wait([copy], me.patience).done:
        stuck = "the assert was launched" if launch.done() else "the assert's launch blocks too"
        return "seen" if may_queue else "FAILED", f".cpu() still blocks; {stuck}"
    if copy.exception() is None:
        return "FAILED", ".cpu() returned data"
    return "ok", f".cpu() raised after {(time.perf_counter() - started) * 1e3:.0f} ms"


def gate_cost(me: Rank) -> tuple[str, str]:
    gate, data = Gate(), torch.ones(1).cuda()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    data.fill_(0)
    torch.cuda.synchronize()

    def kernels(gated: bool) -> float:
        """The device's time for each kernel. All are queued first, so the host has no part."""
        gate.enqueue(gate.counter.value + 1)
        start.record()
        for _ in range(_QUEUED):
            if gated:
                gate.enqueue(0)
            data.fill_(0)
        end.record()
        gate.counter.value += 1
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / _QUEUED

    def enqueuing() -> float:
        started = time.perf_counter()
        gate.enqueue(0)
        return time.perf_counter() - started

    def opening() -> float:
        gate.enqueue(gate.counter.value + 1)
        end.record()
        time.sleep(0.001)
        if end.query():
            raise RuntimeError("a closed gate let the stream pass")
        started = time.perf_counter()
        gate.counter.value += 1
        while not end.query():
            pass
        return time.perf_counter() - started

    def microseconds(measure: Callable[[], float], repeats: int) -> float:
        return statistics.median(measure() for _ in range(repeats)) * 1e6

    delay = microseconds(lambda: kernels(True) - kernels(False), 9)
    return "ok", (
        f"host {microseconds(enqueuing, _QUEUED):.1f} us with ctypes; device {delay:.1f} us if "
        f"open, and {microseconds(opening, 100):.1f} us from opening until an event shows"
    )


def garbage_after_abort(me: Rank, *, count: int) -> tuple[str, str] | None:
    """Rank 2 stays away and rank 0 aborts. Rank 1, next in the ring, does nothing wrong."""
    me.join()
    dist.all_reduce(torch.ones(count).cuda())
    data = torch.ones(count).cuda()
    torch.cuda.synchronize()
    if me.rank == 2:
        return None
    dist.all_reduce(data)
    if me.rank == 0:
        me.store.wait(["launched"])
        time.sleep(_SETTLING_SECONDS)
        me.store.set("aborting", "")
        dist.distributed_c10d._abort_process_group()
        return None
    me.store.set("launched", "")
    me.store.wait(["aborting"])
    copy = in_background(data.cpu)
    path = " (ranks share a GPU, and sockets may hide it)" if "NCCL_HOSTID" in os.environ else ""
    if not wait([copy], me.patience).done:
        return "seen", f"no, its kernel keeps waiting{path}"
    if error := copy.exception():
        return "seen", f"no, .cpu() raised {str(error).splitlines()[0]}"
    return "seen", f"yes, {int(copy.result().ne(me.size).sum())} of {count} wrong, and no error"


def experiments() -> list[Experiment]:
    asserts = [
        Experiment(
            f"assert ends a {'closed gate' if gated else 'spinning kernel'}, connections={queues}",
            2,
            partial(assert_ends_work, gated=gated, may_queue=queues == 1),
            {"CUDA_DEVICE_MAX_CONNECTIONS": str(queues)},
        )
        for queues in (8, 1)  # 8 is CUDA's default.
        for gated in (False, True)
    ]
    aborts = [
        Experiment(
            f"third rank gets garbage after an abort, {count >> 8} KiB",
            3,
            partial(garbage_after_abort, count=count),
        )
        for count in (1 << 8, 1 << 20)  # NCCL has one protocol for small calls and one for large.
    ]
    return [Experiment("gate's cost", 1, gate_cost), *asserts, *aborts]


def play(experiment: Experiment, rank: int, folder: Path, slower: float, results: Any) -> None:
    """Runs in a forked child, which the parent ends once it has a result."""
    gpus, size = torch.cuda.device_count(), experiment.size
    # With blocking wait torch starts no watchdog, which would abort on its own.
    os.environ.update(experiment.environment, TORCH_NCCL_BLOCKING_WAIT="1")
    if size > gpus:
        os.environ["NCCL_HOSTID"] = f"rank{rank}"
    try:
        torch.cuda.set_device(rank % gpus)
        store = FileStore(str(folder / "store"), -1)
        result = experiment.body(Rank(rank, size, store, _PATIENCE_SECONDS * slower))
    except Exception as error:
        traceback.print_exc()
        result = "FAILED", f"rank {rank} raised {error!r}"
    if result is None:
        time.sleep(_EXPERIMENT_SECONDS * slower)  # Its leaving would disturb the others.
    else:
        results.send(result)
    os._exit(0)


def conduct(experiment: Experiment, slower: float) -> tuple[str, str]:
    fork = multiprocessing.get_context("fork")  # Saves importing torch again.
    results, sender = fork.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            fork.Process(target=play, args=(experiment, rank, Path(folder), slower, sender))
            for rank in range(experiment.size)
        ]
        for rank in ranks:
            rank.start()
        sentinels = [rank.sentinel for rank in ranks]
        multiprocessing.connection.wait([results, *sentinels], _EXPERIMENT_SECONDS * slower)
        silence = "FAILED", f"no result; exit statuses {[rank.exitcode for rank in ranks]}"
        verdict, text = results.recv() if results.poll() else silence
        for rank in ranks:
            rank.kill()
        for rank in ranks:
            rank.join(_EXPERIMENT_SECONDS * slower / 3)
    if any(rank.is_alive() for rank in ranks):
        return "FAILED", f"{text}; then a process would not end"
    return verdict, text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slower", type=float, default=1, help="multiplies every time limit")
    slower = parser.parse_args().slower
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)  # A pool of threads would not survive the forks.
    failed = False
    for experiment in experiments():
        verdict, text = conduct(experiment, slower)
        print(f"{verdict:<6} {experiment.title}: {text}", flush=True)
        failed |= verdict == "FAILED"
    os._exit(failed)  # An ordinary exit would wait for a process that does not end.


if __name__ == "__main__":
    main()
