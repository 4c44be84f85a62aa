"""Formats the state of a job in Prometheus's text format."""

from .client import View

# Each rank's, by name: the type, the key in the rank's entry, and the help text.
_METRICS = {
    "calls_total": ("counter", "calls", "Calls that the rank has finished."),
    "bytes_total": ("counter", "bytes", "The sizes of those calls."),
    "wait_seconds": ("gauge", "waited_seconds", "How long the rank has been in its present wait."),
    "up": ("gauge", "is_up", "Whether the rank answered."),
    "awaited": ("gauge", "is_awaited", "Whether the rank is at the end of a chain of waits."),
    "slow": ("gauge", "is_slow", "Whether the rank is persistently late."),
}


def metrics(view: View) -> str:
    ranks = [
        rank
        | {
            "is_up": int(rank["state"] in ("running", "waiting")),
            "is_awaited": int(rank["rank"] in view["waiting_for"]),
            "is_slow": int(rank["rank"] in view["slow"]),
        }
        for rank in view["ranks"]
    ]
    lines = []
    for name, (kind, key, text) in _METRICS.items():
        lines += [f"# HELP ucc_safe_{name} {text}", f"# TYPE ucc_safe_{name} {kind}"]
        for rank in ranks:
            # A zero for a rank that did not answer would read as a reset of its counter.
            if rank["is_up"] or key.startswith("is_"):
                host = rank["host"].replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
                labels = f'job_id="{view["job"]}",rank="{rank["rank"]}",host="{host}"'
                lines.append(f"ucc_safe_{name}{{{labels}}} {rank[key]}")
    return "\n".join(lines)
