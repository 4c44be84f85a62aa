"""UCC_SAFE_REPLACE: which groups run on ucc_safe though they ask for another backend."""

import os

_REPLACEABLE = ("nccl", "gloo", "xccl", "ucc")


def replacement(backend: str, ours: str) -> str:
    """Returns what to create for a request such as "nccl" or "cpu:gloo,cuda:nccl"."""
    setting = os.environ.get("UCC_SAFE_REPLACE", "")
    replaced = set(setting.lower().replace(",", " ").split())
    if not replaced <= set(_REPLACEABLE):
        raise ValueError(
            f"UCC_SAFE_REPLACE is {setting[:80]!r}, but must be a comma-separated list of "
            + ", ".join(_REPLACEABLE)
        )
    requests = [part.rpartition(":") for part in backend.lower().split(",")]
    if not replaced or not any(name in {*replaced, "undefined"} for _, _, name in requests):
        return backend
    if all(name in {*replaced, "undefined", ours} for _, _, name in requests):
        return ours
    return ",".join(
        f"{device}:{ours if name in replaced else name}" for device, _, name in requests
    )
