"""Runs short test jobs: two local ranks for each engine, or all ranks under a launcher."""

import contextlib
import os
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore, Store

from .. import _native, _registration, _status
from . import child, facts
from .child import Deadline
from .report import Json

AS_SET = "as set"  # In place of an engine's name: leave UCC_SAFE_ENGINES as it is.
_CPU_ENGINES = ("shm", "ucc", "gloo")
_GPU_ENGINES = {"cuda": "nccl", "xpu": "xccl"}
_COUNTS = (2, 1 << 18)  # Small and large calls take different paths.


def outcome(error: str | None = None, *, timed_out: bool = False, **route: Any) -> Json:
    result = "unfinished" if timed_out else "failed" if error else "passed"
    unknown: Json = {"engines": [], "interface": None, "declined": {}}
    return {"result": result, "error": error} | unknown | route


def run_rank(store: Store, rank: int, size: int, deadline: Deadline, device: str) -> Json:
    """Joins a job, and checks its allreduce and its send and recv."""
    os.environ.pop("UCC_SAFE_REPORT_DIR", None)  # Keep test failures out of the user's reports.
    try:
        _registration.register()
        timeout = timedelta(seconds=deadline.left())
        dist.init_process_group(
            _registration.NAME, store=store, rank=rank, world_size=size, timeout=timeout
        )
        _check_sums(rank, size, device)
        _check_messages(rank, size, device)
        status = _status.status()
    except Exception as error:
        return outcome(child.describe(error), timed_out=deadline.passed())
    return outcome(
        engines=status["engines"].get(torch.device(device).type, []),
        interface=status["interface"],
        declined=status["declined"],
    )


def _check_sums(rank: int, size: int, device: str) -> None:
    for count in _COUNTS:
        total = torch.full((count,), rank + 1, device=device)
        dist.all_reduce(total)
        if not total.eq(size * (size + 1) // 2).all():
            raise RuntimeError(f"all_reduce of {count} elements gave a wrong sum")


def _check_messages(rank: int, size: int, device: str) -> None:
    previous = (rank - 1) % size
    received = torch.tensor([-1], device=device)
    sending = dist.isend(torch.tensor([rank], device=device), (rank + 1) % size)
    dist.recv(received, previous)
    if sending is not None:
        sending.wait()
    if received.item() != previous:
        raise RuntimeError(f"recv from rank {previous} gave a wrong value")


def device_for_job(host: Json, local_rank: int) -> str:
    """Returns "cpu", unless UCC_SAFE_ENGINES names only GPU engines."""
    named = host["settings"]["UCC_SAFE_ENGINES"]["value"].split(",")
    kinds = [gpu["type"] for gpu in host["gpus"] if _GPU_ENGINES.get(gpu["type"]) in named]
    if not kinds or set(named) & set(_CPU_ENGINES):
        return "cpu"
    return f"{kinds[0]}:{local_rank % len(kinds)}"


def engines_to_test(host: Json) -> list[str]:
    """Returns names such as "shm", "nccl" and, for a CPU engine on GPU memory, "ucc on cuda"."""
    kinds = [gpu["type"] for gpu in host["gpus"]]
    engines = [engine for engine in _CPU_ENGINES if engine != "ucc" or facts.has_ucc(host)]
    engines += [engine for kind, engine in _GPU_ENGINES.items() if kinds.count(kind) >= 2]
    engines += [f"shm on {kind}" for kind in _GPU_ENGINES if kind in kinds]
    if "cuda" in kinds and "ucc" in engines and not _native.why_no_cuda_plugins():
        engines.append("ucc on cuda")
    return engines


def run_pairs(engines: list[str], host: Json, deadline: Deadline) -> dict[str, Json]:
    """Tests all engines at once, so that one that hangs takes no time from the others."""
    with contextlib.ExitStack() as stack:
        pairs = {}
        for engine in engines:
            store_path = f"/proc/self/fd/{stack.enter_context(child.memory_file()).fileno()}"
            ranks = [partial(_rank_of_pair, engine, host, store_path, n, deadline) for n in (0, 1)]
            pairs[engine] = [stack.enter_context(child.start(rank, deadline)) for rank in ranks]
        return {engine: _worst([wait() for wait in pair]) for engine, pair in pairs.items()}


def _rank_of_pair(engine: str, host: Json, store_path: str, rank: int, deadline: Deadline) -> Json:
    engine, _, kind = engine.partition(" on ")
    kind = next((kind for kind, name in _GPU_ENGINES.items() if name == engine), kind)
    if engine == AS_SET:
        device = device_for_job(host, rank)
    else:
        count = sum(gpu["type"] == kind for gpu in host["gpus"])
        device = f"{kind}:{rank % count}" if kind else "cpu"
        os.environ["UCC_SAFE_ENGINES"] = f"shm,{engine}" if kind else engine
    store = FileStore(store_path, -1)
    result = run_rank(store, rank, 2, deadline, device)
    if kind and result["result"] == "passed" and engine not in result["engines"]:
        result = outcome(result["declined"].get(engine, "another engine served in its place"))
    store.set(f"done/{rank}", "")
    if result["result"] == "passed":  # An earlier exit would fail the peer's last call.
        store.wait([f"done/{1 - rank}"])
    return result


def _worst(results: list[child.Result]) -> Json:
    outcomes = [one.value or outcome(one.error, timed_out=one.timed_out) for one in results]
    return min(outcomes, key=lambda one: ["failed", "unfinished", "passed"].index(one["result"]))
