"""Hooks that report a rank's uncaught exception or crash, and close its groups at exit."""

import faulthandler
import multiprocessing
import multiprocessing.util
import os
import signal
import sys
import threading
import traceback
from types import TracebackType

from ucc_safe import _native
from ucc_safe.errors import Error

_MAX_SUMMARY_LENGTH = 4000
_LIBRARY_FOLDERS = tuple(sys.modules[name].__path__[0] + os.sep for name in ("torch", "ucc_safe"))

_installed_in: int | None = None
_handlers_enabled = True
_reported: BaseException | None = None


def install() -> None:
    """Called for every new group. Installs the hooks once per process."""
    global _installed_in, _handlers_enabled
    if _installed_in != os.getpid() or not sys.modules["torch.distributed"].is_initialized():
        settings = {row["name"]: row["value"] for row in _native.load().settings()}
        _handlers_enabled = settings["UCC_SAFE_CRASH_HANDLERS"] == "1"
    if _handlers_enabled:
        _native.load().watch_for_interrupts()
    if _installed_in == os.getpid():
        return
    if _installed_in is None:
        _chain_excepthook()
    _installed_in = os.getpid()
    _set_up_stack_dumps()
    if multiprocessing.parent_process() is not None:
        # multiprocessing's children end with os._exit, which skips atexit.
        multiprocessing.util.Finalize(None, _at_end_of_child, exitpriority=-100)


def departure_remark() -> str:
    """Tells peers the exception in flight, as in `finally: dist.destroy_process_group()`."""
    error = _failure_in(sys.exc_info()[1])
    return f" while handling\n  {_summary(error)}" if error else ""


def _set_up_stack_dumps() -> None:
    """Gives C++ faulthandler's stack dumper, which works without the GIL.

    Python exports it only as a signal handler, so we register it for an unused signal. C++ then
    takes the function pointer and restores the signal.
    """
    spare = range(signal.SIGRTMAX - 1, signal.SIGRTMIN, -1)
    number = next(filter(_native.load().is_signal_unused, spare), None)
    try:
        if number is not None:
            file = _native.load().create_memory_file("ucc_safe-stacks")
            faulthandler.unregister(number)  # Or in a forked child, registering does nothing.
            faulthandler.register(number, file, all_threads=True)
            _native.load().take_stack_printer(number, file)
    except RuntimeError:
        pass  # Reports then lack their stacks.


def _chain_excepthook() -> None:
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, where: TracebackType | None) -> None:
        try:
            if threading.main_thread().is_alive():  # Errors during shutdown are not failures.
                _report(error)
        finally:
            previous(kind, error, where)

    sys.excepthook = hook


def at_exit() -> None:
    # Our excepthook misses the error if another hook replaced it, or under multiprocessing.
    _report(sys.exc_info()[1] or getattr(sys, "last_value", None))
    _native.load().close_all_groups()


def _at_end_of_child() -> None:
    """Joins the other threads first. multiprocessing would do so after the groups are closed."""
    raised = sys.exc_info()[1]
    if raised is None or (isinstance(raised, SystemExit) and not raised.code):
        threading._shutdown()  # type: ignore[attr-defined]
    at_exit()


def _failure_in(error: BaseException | None) -> BaseException | None:
    if isinstance(error, SystemExit):
        return _failure_in(error.__context__) if error.code else None
    return error


def _report(raised: BaseException | None) -> None:
    global _reported
    error = _failure_in(raised)
    interactive = hasattr(sys, "ps1") or sys.flags.inspect
    if error is None or error is _reported or interactive or not _handlers_enabled:
        return
    _reported = error
    ours = error if isinstance(error, Error) else None
    summary = _summary(error)
    _native.load().report_exception(
        type(error).__name__ if ours else "exception",
        summary,
        _encodable(str(error)) if ours else summary,
        _encodable("".join(traceback.format_exception(error))),
        ours.ranks if ours else [],
    )


def _summary(error: BaseException) -> str:
    """Returns "RuntimeError: bad dtype (model.py:88 in forward)", naming the user's own code."""
    text = "".join(traceback.format_exception_only(error)).strip()[:_MAX_SUMMARY_LENGTH]
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = [one for one in frames if not one.filename.startswith(_LIBRARY_FOLDERS)]
    if frames and not isinstance(error, Error):
        frame = (user_frames or frames)[-1]
        text += f" ({os.path.basename(frame.filename)}:{frame.lineno} in {frame.name})"
    return _encodable(text)


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
