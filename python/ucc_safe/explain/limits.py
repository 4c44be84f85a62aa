"""How much input is accepted."""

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
