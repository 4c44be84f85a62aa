"""Hooks that report a rank's uncaught exception or crash, and close its groups at exit."""

import contextlib
import faulthandler
import functools
import itertools
import multiprocessing
import multiprocessing.util
import os
import signal
import sys
import threading
import traceback
from types import TracebackType
from typing import NoReturn

from ucc_safe import _frames, _native
from ucc_safe.errors import Error

_installed_in: int | None = None  # A process id.
_handlers_enabled = True
_reported: BaseException | None = None


def install() -> None:
    """Called for every new group. Installs the hooks once per process."""
    global _installed_in, _handlers_enabled
    if _installed_in != os.getpid() or not sys.modules["torch.distributed"].is_initialized():
        _handlers_enabled = _native.settings()["UCC_SAFE_CRASH_HANDLERS"] == "1"
    if _handlers_enabled:
        _native.load().watch_for_interrupts()
        if "TORCHELASTIC_RUN_ID" in os.environ:
            _native.load().delay_sigterm_after_a_loss()
    if _installed_in == os.getpid():
        return
    if _installed_in is None:
        _watch_exceptions()
    _installed_in = os.getpid()
    _set_up_stack_dumps()
    if multiprocessing.parent_process() is not None:
        # multiprocessing's children end with os._exit, which skips atexit.
        multiprocessing.util.Finalize(None, _at_end_of_child, exitpriority=-100)


def _set_up_stack_dumps() -> None:
    """Gives C++ faulthandler's stack dumper, which works without the GIL.

    Python exports it only as a signal handler, so we register it for unused signals. C++ then
    takes the function pointer and restores the signals.
    """
    spare = range(signal.SIGRTMAX - 1, signal.SIGRTMIN, -1)
    native = _native.load()
    numbers = list(itertools.islice(filter(native.is_signal_unused, spare), 2))
    with contextlib.suppress(RuntimeError):  # Reports then lack their stacks.
        if len(numbers) == 2:
            file = native.create_memory_file("ucc_safe-stacks")
            for number in numbers:
                faulthandler.unregister(number)  # Otherwise register() is a no-op after a fork.
                faulthandler.register(number, file, all_threads=number == numbers[0])
            native.take_stack_printer(*numbers, file)


def _watch_exceptions() -> None:
    _native.load().on_uncaught_exception(_report_unless_exiting)
    previous_hook, previous_exit = sys.excepthook, sys.exit

    def hook(kind: type[BaseException], error: BaseException, where: TracebackType | None) -> None:
        try:
            _report_unless_exiting(error)
        finally:
            previous_hook(kind, error, where)

    @functools.wraps(previous_exit)
    def exit(status: str | int | None = None, /) -> NoReturn:
        try:
            previous_exit(status)
        except SystemExit as error:
            if caller := sys._getframe().f_back:
                error.__traceback__ = TracebackType(None, caller, caller.f_lasti, caller.f_lineno)
            raise

    sys.excepthook = hook
    if sys.version_info < (3, 12):  # There, sys.exit creates no exception object unless caught.
        sys.exit = exit


def _report_unless_exiting(error: BaseException) -> None:
    if threading.main_thread().is_alive():  # Errors during shutdown are not failures.
        _report(error)


def at_exit() -> None:
    if _installed_in is None:
        return
    _report(sys.exc_info()[1])  # multiprocessing calls no excepthook.
    _native.load().close_all_groups(_frames.remark_on(_reported))


def _at_end_of_child() -> None:
    """Joins the other threads first. multiprocessing would do so after the groups are closed."""
    raised = sys.exc_info()[1]
    if raised is None or (isinstance(raised, SystemExit) and not raised.code):
        threading._shutdown()  # type: ignore[attr-defined]
    at_exit()


def _report(raised: BaseException | None) -> None:
    """Tells the other ranks that this one has failed, and writes its failure report."""
    global _reported
    error = _frames.failure_in(raised)
    interactive = hasattr(sys, "ps1") or sys.flags.inspect
    if error is None or error is _reported or interactive:
        return
    _reported = error
    if not _handlers_enabled:
        return
    ours = error if isinstance(error, Error) else None
    summary = _frames.summary(error)
    _native.load().report_exception(
        type(error).__name__ if ours else "exception",
        summary,
        _frames.printable(str(error)) if ours else summary,
        _frames.printable("".join(traceback.format_exception(error))),
        ours.ranks if ours else [],
    )
