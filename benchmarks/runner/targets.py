"""The speed targets on a GPU, and how a sweep stands against them."""

from runner.flags import MIB, format_size
from runner.table import Line, usual_times

LARGE = 16 * MIB
LEAST_BANDWIDTH = 0.97  # of NCCL's, for large calls
MOST_ADDED_MICROSECONDS = 15  # to a small call


def describe(ours: list[Line], nccl: list[Line]) -> str:
    """Gives the worst row for each target."""
    our_times, their_times = usual_times(ours), usual_times(nccl)
    # A backend may skip a call without data, so its time says nothing.
    rows = [(case.size, time, their_times[case]) for case, time in our_times.items() if case.size]
    bandwidth = added = "not measured"
    if large := [(theirs / time, size) for size, time, theirs in rows if size >= LARGE]:
        share, size = min(large)
        bandwidth = f"{share:.1%} at {format_size(size)}, the lowest"
    if small := [(size, theirs - time) for size, time, theirs in rows if size < LARGE]:
        size, lead = min(small)
        added = f"{-lead:.1f} us at {format_size(size)}"
    return (
        f"#\n# Bus bandwidth relative to nccl's, from {format_size(LARGE)} up: {bandwidth} "
        f"(target: at least {LEAST_BANDWIDTH:.0%})\n"
        f"# Time added to nccl's smallest call: {added} "
        f"(target: at most {MOST_ADDED_MICROSECONDS} us)"
    )
