"""Limits on the input, which is untrusted."""

MAX_FILES = 100_000
MAX_RANKS = 100_000
MAX_REPORT_BYTES = 4 << 20
MAX_LOG_BYTES = 4 << 30  # After decompression.
MAX_LINE = 2000  # Characters of a log line that are looked at.
MAX_BLOCK_LINES = 40  # Lines that are kept of one stack or one message.

LIMITS = (
    f"{MAX_FILES:,} files, {MAX_RANKS:,} ranks, {MAX_REPORT_BYTES >> 20} MiB a report, "
    f"{MAX_LOG_BYTES >> 30} GiB a log"
)


class InputError(Exception):
    """The input cannot be read. The message is shown to the user."""


def check_log_size(size: int) -> None:
    if size > MAX_LOG_BYTES:
        limit = MAX_LOG_BYTES >> 30
        raise InputError(f"a log past the limit of {limit} GiB: pass its end, with `tail -c`")


def check_process_count(count: int) -> None:
    if count > MAX_RANKS:
        raise InputError(f"a log of more than {MAX_RANKS:,} processes")
