"""`grow()` and `join()`: add ranks to a running job.

A failure detector's membership is fixed, so members and newcomers form a new job beside the old
one. One key in the store then decides for all of them which of the two goes on.
"""

import contextlib
import functools
import json
import secrets
import sys
import time
import traceback
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import BarrierOptions, PrefixStore, Store
from torch.autograd.profiler import record_function
from torch.distributed import DistStoreError

from ucc_safe import _backend, _compat, _native, _worker, recovery
from ucc_safe._timed_store import TimedStore
from ucc_safe._waiting_list import POLL_SECONDS, PREFIX, WaitingList, await_plan
from ucc_safe.errors import BootstrapError, Error, PeerError

_ATTEMPTS_TO_JOIN = 3  # The job waits for each attempt.

has_joined = False  # Whether this process came as a newcomer.


@dataclass(frozen=True)
class _Plan:
    name: str
    former_ranks: list[int | None]  # By new rank.
    worker_ids: list[str]  # By new rank.
    group_seconds: float
    attempt_seconds: float


class _Abandoned(Exception):
    """All members and newcomers have given up a plan, and the old job goes on."""


def grow(
    store: Store | None = None, wait_for: int = 0, *, timeout: timedelta | None = None
) -> list[int | None]:
    """Admits the processes that wait in `join(store)`, and returns each rank's former rank.

    Every member must call it. A newcomer's former rank is None. If nobody is admitted, nothing
    changes; otherwise the default group is replaced, and all other groups are destroyed.

    It waits until `wait_for` newcomers are there, for at most `timeout`, which defaults to the
    default group's. `store` defaults to that of `ucc-safe run --max-replacements`.
    """
    if not isinstance(wait_for, int) or wait_for < 0:
        raise ValueError(f"wait_for must be a number of newcomers, not {wait_for!r}")
    store = _checked(store if store is not None else launcher_store())
    _backend.check_timeout(timeout)
    former: list[int | None] = list(range(_backend.require(None).size()))
    while True:
        try:
            grown = admit(store, wait_for, timeout)
            return [None if rank is None else former[rank] for rank in grown] if grown else former
        except PeerError:
            if not dist.is_initialized():
                raise
            former = [former[rank] for rank in recovery.shrink()]
            if not wait_for:
                return former  # Other survivors may have returned already.


def join(
    store: Store, *, timeout: timedelta | None = None, device_id: torch.device | int | None = None
) -> list[int | None]:
    """Waits until a job's `grow(store)` admits this process, and returns what that returns.

    `timeout` bounds the wait. The default group gets the members' timeout, and `device_id`.
    """
    store = _checked(store)
    _backend.check_timeout(timeout)
    if dist.is_initialized():
        raise ValueError("the default process group exists already: destroy it first")
    device = _checked_device(device_id) if device_id is not None else None
    worker_id = _worker.current.id if _worker.current else ""
    for _ in range(_ATTEMPTS_TO_JOIN):
        try:
            rank, fields = await_plan(store, worker_id, timeout or dist.default_pg_timeout)
        except DistStoreError as error:
            raise BootstrapError(f"cannot join: {error}") from None
        try:
            plan = _Plan(**fields)
        except TypeError as error:
            raise BootstrapError(f"cannot join: the job's answer is malformed: {error}") from None
        try:
            return _move_to_new_job(store, plan, rank, device)
        except _Abandoned as error:
            problem = str(error)
        except BaseException as error:
            _leave_new_job(error)
            raise
    raise BootstrapError(f"cannot join after {_ATTEMPTS_TO_JOIN} attempts. The last:\n  {problem}")


def launcher_store() -> Store | None:
    worker = _worker.of(_backend.require(None).job)
    return worker.store if worker else None


def admit(
    store: Store, wait_for: int = 0, timeout: timedelta | None = None
) -> list[int | None] | None:
    """As grow(), but raises on a loss, and returns None if nobody is admitted. It is a barrier."""
    backend = _backend.require(None)
    limit = (timeout or backend.options._timeout or recovery.FOREVER).total_seconds()
    deadline = time.monotonic() + limit
    while True:
        proposal = _propose(_waiting_list(store), backend, wait_for) if backend.rank() == 0 else b""
        summary = torch.tensor([len(proposal), time.monotonic() > deadline], device="cpu")
        with record_function("ucc_safe.internal.grow"):
            dist.all_reduce(summary)
            length, has_expired = summary.tolist()
            plan = _Plan(**json.loads(broadcast_bytes(proposal, length, 0))) if length else None
        if plan:
            with contextlib.suppress(_Abandoned):
                return _move_to_new_job(store, plan, plan.former_ranks.index(backend.rank()))
        elif not wait_for:
            return None
        elif has_expired:
            raise BootstrapError(
                f"cannot grow: fewer than {wait_for} newcomers came within {limit:g} s"
            )
        else:
            time.sleep(POLL_SECONDS)


def broadcast_bytes(data: bytes, length: int, source: int) -> bytearray:
    buffer = bytearray(data or length)
    dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), source)
    return buffer


def _checked(store: object) -> Store:
    if not isinstance(store, Store):
        raise TypeError(f"store must be a torch.distributed.Store, not {store!r}")
    return store


def _checked_device(device_id: torch.device | int) -> torch.device:
    """init_process_group checks this too, but only after the job has decided to grow."""
    accelerator, count = torch.accelerator.current_accelerator(), torch.accelerator.device_count()
    if device_id == torch.device("cpu:0") and _compat.ACCEPTS_CPU_AS_DEVICE:
        return torch.device(device_id)
    if accelerator is not None:
        device = torch.device(device_id)
        if device.type == accelerator.type and device.index in range(count):
            return device
    raise ValueError(
        f"device_id must be one of this host's {count} accelerators, with its index, not "
        f"{device_id!r}"
    )


def _leave_new_job(error: BaseException | None) -> None:
    """Drops every reference to the job, which closes it, so that the members stop waiting."""
    recovery._unfinished = None
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


# Kept between calls, so that rank 0 reads each request only once.
_waiting_list = functools.lru_cache(maxsize=1)(WaitingList)


@functools.lru_cache(maxsize=1)
def _warn_once(_: WaitingList) -> None:
    message = "the store for newcomers does not answer, so the job goes on without admitting any"
    print(f"[ucc_safe rank 0] warning: {message}", file=sys.stderr)


def _propose(waiting: WaitingList, backend: Any, wait_for: int) -> bytes:
    """Rank 0 picks the newcomers, and sends them the plan. Returns it, or b"" if there is none."""
    worker = _worker.of(backend.job)
    members = worker.ids_in_world(backend.job) if worker else [""] * backend.size()
    try:
        if not (picked := waiting.pick(wait_for, members)):
            return b""
        ids = [*members, *picked.values()]
        order = list(range(len(ids)))
        if all(ids):  # A replacement takes the place of the lost rank, beside the same neighbours.
            order.sort(key=lambda index: _worker.rank_of(ids[index]))
        group_seconds = (backend.options._timeout or recovery.FOREVER).total_seconds()
        settings = _native.settings()
        plan = _Plan(
            secrets.token_hex(8),
            [index if index < len(members) else None for index in order],
            [ids[index] for index in order],
            group_seconds,
            # A member that never hears of the plan waits in shrink() for a group's timeout.
            min(float(settings["UCC_SAFE_PEER_TIMEOUT"]) or group_seconds, group_seconds / 2),
        )
        for index, number in enumerate(picked, len(members)):
            waiting.accept(number, order.index(index), asdict(plan))
    except DistStoreError:
        _warn_once(waiting)
        return b""
    return json.dumps(asdict(plan)).encode()


def _move_to_new_job(
    store: Store, plan: _Plan, rank: int, device: torch.device | None = None
) -> list[int | None]:
    """Carries out the plan, in which this process has `rank`. Returns the former ranks."""
    global has_joined
    with recovery.lock:
        job = _form_job(store, plan, rank)
        if _worker.current and all(plan.worker_ids):
            _worker.current.enter(job, plan.worker_ids)
        survivors = recovery.move_to(job, timedelta(seconds=plan.group_seconds), device)
        has_joined |= plan.former_ranks[rank] is None
    return [plan.former_ranks[survivor] for survivor in survivors]


def _form_job(store: Store, plan: _Plan, rank: int) -> Any:
    """Returns the new job. If any rank does, no rank raises _Abandoned."""
    store, size = PrefixStore(f"{PREFIX}/{plan.name}", store), len(plan.former_ranks)
    limit = timedelta(seconds=plan.attempt_seconds)
    try:
        backend = _backend.create_standalone(store, "grow", rank, size, limit)
    except Error as error:
        raise _Abandoned(error) from None  # Nobody can pass the barrier below.
    job, problem = backend.job, ""
    try:
        try:
            backend.barrier(BarrierOptions()).wait()
        except Error as error:
            problem = str(error)
        vote = "abort" if problem else "commit"
        decision = TimedStore(store, plan.attempt_seconds).compare_set("decision", "", vote)
    except BaseException as error:
        # Either job may be the one that goes on, so this rank must not shrink the old one.
        if dist.is_initialized():
            dist.destroy_process_group()
        if isinstance(error, DistStoreError):
            own = plan.former_ranks[rank]
            message = f"this process leaves the job, as it cannot tell if that has grown: {error}"
            raise BootstrapError(message, [] if own is None else [own]) from None
        raise
    finally:
        with contextlib.suppress(Error):
            backend.shutdown()
    if decision != "commit":
        raise _Abandoned(problem or "another rank gave up")
    return job
