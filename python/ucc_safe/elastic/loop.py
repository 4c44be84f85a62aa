"""`run`: calls a training function again after each change of the job's ranks."""

import functools
import gc
import itertools
import traceback
import zlib
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store
from torch.autograd.profiler import record_function

from ucc_safe import _backend, _native, _worker, growth, recovery, status
from ucc_safe.errors import MismatchError, PeerError

from .state import REMOTE_ERROR, Restart, State

P = ParamSpec("P")
S = TypeVar("S", bound=State)
T = TypeVar("T")

_NEWS_SECONDS = 1.0  # How long to wait for news of a loss.
_POLL_SECONDS = 0.01

_calls = itertools.count(1)
# Whether the default group used the GPU before run() could choose to keep that after a failure.
_gpu_was_opened_early = False


def run(
    function: Callable[Concatenate[S, P], T], store: Store | None = None
) -> Callable[Concatenate[S, P], T]:
    """Decorates a function that takes a State, so that it is called again after a loss.

    Before each call, all ranks are brought to one commit. Newcomers are admitted from `store`,
    which defaults to that of `ucc-safe run --max-replacements`.
    """
    _keep_gpu()

    @functools.wraps(function)
    def wrapper(state: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if not isinstance(state, State):
            raise TypeError(f"the first argument must be an elastic.State, not {type(state)}")
        loop = _Loop(state, f"call {next(_calls)} of {getattr(function, '__name__', 'it')}")
        state._store = store if store is not None else growth.launcher_store()
        try:
            return loop.run(lambda: function(state, *args, **kwargs))
        finally:
            state._store = None

    return wrapper


@functools.cache
def _keep_gpu() -> None:
    global _gpu_was_opened_early
    _native.load().keep_gpu_from_now_on()
    if dist.is_initialized() and _backend.find(None) and set(status()["engines"]) != {"cpu"}:
        _gpu_was_opened_early = _native.settings()["UCC_SAFE_KEEP_GPU"] == "0"


class _Loop:
    def __init__(self, state: State, name: str) -> None:
        self._state, self._name = state, name
        worker = _worker.of(_backend.require(None).job)
        size = 0 if growth.has_joined else dist.get_world_size()  # A newcomer asks the members.
        self._full_size = worker.full_size if worker else size

    def run(self, call: Callable[[], T]) -> T:
        self._state._begin(growth.has_joined)
        while True:
            try:
                self._synchronize()
                result = call()
                with record_function(
                    "ucc_safe.internal.elastic.return"
                ):  # Stay until all ranks are done.
                    dist.all_reduce(torch.zeros(1, device="cpu"))
                return result
            except Restart:
                pass
            except BaseException as error:
                if not _is_caused_by_loss(error) or not _shrink():
                    raise
                # A failed Work holds its error, and so these frames, where gc cannot see it.
                traceback.clear_frames(error.__traceback__)
                error.__traceback__ = None
            # An old DDP wrapper must take its hooks off the parameters before a new one adds its.
            gc.collect()

    def _synchronize(self) -> None:
        """Every rank comes here right after a new default group, so all make the same calls."""
        global _gpu_was_opened_early
        state = self._state
        state._admit()
        name = zlib.crc32(self._name.encode())
        own = [state._commits, state._point(), self._full_size, _gpu_was_opened_early, name]
        rows = [torch.tensor(own, device="cpu") for _ in range(dist.get_world_size())]
        with record_function("ucc_safe.internal.elastic.run"):
            dist.all_gather(rows, torch.tensor(own, device="cpu"))
        commits, points, sizes, opened_early, names = torch.stack(rows).T.tolist()
        self._full_size = max(sizes)
        if others := [rank for rank, other in enumerate(names) if other != name]:
            raise MismatchError(
                f"some ranks are in another function or call than {self._name}; a newcomer can "
                "join only the first",
                others,
            )
        backend = _backend.require(None)
        if any(opened_early) and backend.job:  # A new default group will keep the GPU.
            _gpu_was_opened_early = False
            with record_function("ucc_safe.internal.elastic.run"):
                dist.barrier()
            recovery.move_to(backend.job, backend.options._timeout)
            raise Restart
        missing = self._full_size - dist.get_world_size()
        if missing > 0 and state._needs_all_ranks and state._store is not None:
            growth.admit(state._store, wait_for=missing)
            raise Restart
        state._roll_back(commits, points)
        growth.has_joined = False


def _is_caused_by_loss(error: BaseException) -> bool:
    if isinstance(error, KeyboardInterrupt | SystemExit) or not dist.is_initialized():
        return False
    # DDP and distributed checkpoints wrap our errors in their own, so ask the group too.
    return isinstance(error, PeerError) or int(_backend.require(None).get_error()) == REMOTE_ERROR


def _shrink() -> bool:
    """Returns whether to go on: not if nobody is gone, or if a rank's program has ended."""
    job = _backend.require(None).job
    if job is None:
        return False
    before = job.world

    def ended_ranks() -> set[int]:
        return set(job.peer_states().keys() & before) - recovery.lost_members(job)

    # A peer's error can arrive before our failure detector has noticed the loss.
    polls = recovery.polls(_NEWS_SECONDS, _POLL_SECONDS)
    if not any(job.peer_states().keys() & before or job.is_excluded() for _ in polls):
        return False
    if ended_ranks():
        return False
    recovery.shrink()
    return dist.get_world_size() < len(before) and not ended_ranks()
