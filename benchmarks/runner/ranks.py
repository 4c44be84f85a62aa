"""Runs a task on ranks: our own on loopback, or those that torchrun started."""

import ctypes
import multiprocessing
import os
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Generic, TypeVar

import torch
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore
from torch.distributed.rendezvous import rendezvous

from runner.world import World

T = TypeVar("T")

PR_SET_PDEATHSIG = 1
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "UCC_SAFE_INTERFACE": "lo"}


class RunError(Exception):
    """A rank failed, died or took too long."""


@dataclass(frozen=True)
class Job(Generic[T]):
    task: Callable[[World], T]
    ranks: int
    device: str = "cpu"
    timeout: float = 120  # of each call, in seconds
    limit: float | None = None  # of the whole job
    cores: int | None = None  # confines all ranks to this many

    def run_rank(self, store: Store, rank: int, local_rank: int) -> T:
        if self.cores:
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: self.cores])
        try:
            world = World(store, rank, self.ranks, self.device, local_rank, self.timeout)
            result = self.task(world)
            world.leave()
        except Exception as error:
            raise RunError(f"rank {rank} failed: {type(error).__name__}: {error}") from error
        return result


def join(job: Job[T]) -> T:
    """Runs as one of torchrun's ranks. torchrun ends the others if one dies."""
    try:
        store, rank, _ = next(rendezvous("env://", timeout=timedelta(seconds=job.timeout)))
        local_rank = int(os.environ.get("LOCAL_RANK", rank))
    except (RuntimeError, ValueError) as error:
        raise RunError(f"cannot join the other ranks: {error}") from error
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return job.run_rank(PrefixStore(f"attempt {attempt}", store), rank, local_rank)


def start(job: Job[T]) -> T:
    """Starts the ranks and returns rank 0's result. The first failure ends them all."""
    # Forking spares each rank the import of torch, but CUDA does not survive it.
    context = multiprocessing.get_context("spawn" if job.device == "cuda" else "fork")
    processes: dict[Connection, BaseProcess] = {}
    try:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            for rank in range(job.ranks):
                reader, writer = context.Pipe(duplex=False)
                process = context.Process(  # type: ignore[attr-defined]
                    target=_rank_main, args=(job, rank, listener, writer), name=f"rank {rank}"
                )
                process.start()
                writer.close()
                processes[reader] = process
        return _supervise(job, processes)
    finally:
        for process in processes.values():
            process.kill()
        for reader, process in processes.items():
            process.join()
            reader.close()


def _supervise(job: Job[T], processes: dict[Connection, BaseProcess]) -> T:
    deadline = job.limit and time.monotonic() + job.limit
    results: dict[Connection, T] = {}
    failure: RunError | None = None
    while pending := [reader for reader in processes if reader not in results]:
        # A death is what makes the other ranks fail, but it may show a moment later.
        ready = wait(pending, 0.5 if failure else deadline and deadline - time.monotonic())
        if not ready:
            raise failure or RunError(f"the ranks did not finish in {job.limit} s")
        for reader in filter(ready.__contains__, pending):
            try:
                results[reader] = result = reader.recv()
            except EOFError:
                raise RunError(_describe_end(processes[reader], job.timeout)) from None
            if isinstance(result, RunError):
                failure = failure or result
    if failure:
        raise failure
    for process in processes.values():
        process.join(job.timeout)
        if process.exitcode != 0:
            raise RunError(_describe_end(process, 0))
    return results[next(iter(processes))]


def _describe_end(process: BaseProcess, patience: float) -> str:
    process.join(patience)
    if process.exitcode is None:
        return f"{process.name} did not exit"
    if process.exitcode < 0:
        return f"{process.name} died of {signal.Signals(-process.exitcode).name}"
    return f"{process.name} exited with status {process.exitcode}"


def _rank_main(job: Job[T], rank: int, listener: socket.socket, results: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    _end_with_parent()
    for name, value in LOOPBACK.items():
        os.environ.setdefault(name, value)
    if job.device == "cuda" and job.ranks > torch.cuda.device_count():
        # NCCL lets ranks share a GPU if it takes them to be on different hosts.
        os.environ.update(NCCL_HOSTID=f"benchmark-rank-{rank}", NCCL_SOCKET_IFNAME="lo")
    try:
        store = _open_store(job, rank, listener)
        results.send(job.run_rank(store, rank, rank))
    except RunError as error:
        results.send(error)
        # Leaving would make the other ranks fail too, and bury the cause.
        signal.pause()


def _open_store(job: Job[T], rank: int, listener: socket.socket) -> Store:
    host, port = listener.getsockname()
    try:
        return TCPStore(
            host,
            port,
            is_master=rank == 0,
            timeout=timedelta(seconds=job.timeout),
            wait_for_workers=False,
            master_listen_fd=listener.detach() if rank == 0 else None,
        )
    except RuntimeError as error:
        raise RunError(f"rank {rank} cannot join the others: {error}") from error
    finally:
        listener.close()


def _end_with_parent() -> None:
    """The kernel does it, since a rank that hangs may hold the GIL."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if (parent := multiprocessing.parent_process()) and parent.pid != os.getppid():
        os._exit(1)
