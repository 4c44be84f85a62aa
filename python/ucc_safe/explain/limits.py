"""Limits on the input, which is untrusted."""

MAX_FILES = 100_000
MAX_RANKS = 100_000
MAX_REPORT_BYTES = 4 << 20
MAX_DUMP_BYTES = 64 << 20
MAX_LOG_BYTES = 4 << 30  # After decompression.
LIMITS = "100,000 files, 100,000 ranks, 4 MiB a report, 64 MiB a dump, 4 GiB a log"


class InputError(Exception):
    """The input cannot be read. The message is shown to the user."""


def check_log_size(size: int) -> None:
    if size > MAX_LOG_BYTES:
        raise InputError("a log past the limit of 4 GiB: pass its end, with `tail -c`")


def check_process_count(count: int) -> None:
    if count > MAX_RANKS:
        raise InputError(f"a job of more than {MAX_RANKS:,} processes is past the limit")
