"""Turns facts into findings, each with its remedy."""

import os
from collections.abc import Iterator
from pathlib import Path

from .._native import WITHOUT_UCC
from ..wording import name_ranks
from . import facts
from .report import Finding, Json

_MIN_FREE_DEV_SHM = 256 << 20
_GET_UCC = "To use UCC, rebuild without UCC_SAFE_WITH_UCC=OFF."
_BAD_INTERFACE = "UCC_SAFE_INTERFACE is"
_FIX_INTERFACE = "Unset UCC_SAFE_INTERFACE, or name an interface that works."
_REMEDY_BY_SYMPTOM = {
    WITHOUT_UCC: _GET_UCC,
    _BAD_INTERFACE: _FIX_INTERFACE,
    "no network leads": "Let TCP pass between these hosts in both directions, on all ports.",
    "no engine in": "Unset UCC_SAFE_ENGINES, or fix one of the engines that were declined.",
    "Too many open files": "Raise the limit on descriptors, as with `ulimit -n 65536`.",
    "UCC_SAFE_": "Give that setting the same good value on every rank.",
}
_REMEDY_BY_ENGINE = {
    "shm": "Run a host's ranks as one user, in one container, with /proc mounted.",
    "ucc": "Check UCX_NET_DEVICES, UCX_TLS and the firewall. UCX_LOG_LEVEL=info tells more.",
    "gloo": "Check GLOO_SOCKET_IFNAME, and use a torch that was built with Gloo.",
    "nccl": "Check the driver and the NCCL_* variables. NCCL_DEBUG=INFO tells more.",
}
_SEE_THE_LOG = "Run the job with UCC_SAFE_LOG=debug to see the step that fails."
MORE_TIME = "Run again with a longer --limit."
REINSTALL = "Reinstall ucc_safe with `pip install --force-reinstall --no-deps --no-cache-dir`."
START_ALL_RANKS = (
    "Start the doctor on every rank, and check that all hosts reach the store's address and port "
    "(MASTER_ADDR and MASTER_PORT). If ranks are only slow to start, use a longer --limit."
)


def on_host(host: Json, world_size: int) -> Iterator[Finding]:
    descriptors, locked = host["limits"]["descriptors"], host["limits"]["locked_memory"]
    if descriptors is not None and descriptors < max(1024, 8 * world_size):
        yield Finding(
            "warning",
            f"a process may open only {descriptors} descriptors, and over TCP each group needs "
            "some for every peer",
            _REMEDY_BY_SYMPTOM["Too many open files"],
        )
    if host["rdma_ports"] and locked is not None:
        yield Finding(
            "warning",
            f"RDMA must lock memory, and only {locked >> 10} KiB may be locked",
            "Use `ulimit -l unlimited`, or `--ulimit memlock=-1` for a container.",
        )
    for port in host["rdma_ports"]:
        if "ACTIVE" not in port["state"]:
            text = f"RDMA port {port['name']} is not active ({port['state']})"
            yield Finding("note", text, "If it should be, check its cable and the subnet manager.")
    if (free := (host["dev_shm"] or {}).get("free", 0)) < _MIN_FREE_DEV_SHM:
        yield Finding(
            "note",
            f"/dev/shm has {free >> 20} MiB free. The shm engine does not use it, but NCCL and "
            "torch's DataLoader do",
            "Clear it, or give the container more, as with `--shm-size=8g`.",
        )
    if not facts.has_ucc(host):
        yield Finding("note", f"there is no ucc engine: {WITHOUT_UCC}", _GET_UCC)
    omitted = (host["build"] or {}).get("cuda_plugins_omitted")
    if omitted and any(gpu["type"] == "cuda" for gpu in host["gpus"]):
        yield Finding(
            "note",
            f"UCC's CUDA plugins were left out, so UCC cannot move CUDA memory: {omitted}",
            "To use UCC on GPUs, rebuild with conda-forge's UCC, or UCC_HOME naming one for CUDA.",
        )
    folder = host["settings"].get("UCC_SAFE_REPORT_DIR", {}).get("value")
    if folder and not _can_write_in(Path(folder).absolute()):
        yield Finding(
            "warning",
            f"no report can be written to {folder}",
            "Set UCC_SAFE_REPORT_DIR to a folder that every rank may write to.",
        )


def _can_write_in(folder: Path) -> bool:
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


def on_engine(engine: str, outcome: Json) -> Iterator[Finding]:
    text = f"the {engine} engine did not pass its test on two ranks: {outcome['error']}"
    if outcome["result"] == "unfinished":
        yield Finding("warning", text, MORE_TIME)
    elif outcome["result"] == "failed":
        remedy = _REMEDY_BY_ENGINE.get(engine.split()[0], _SEE_THE_LOG)
        yield Finding("warning", text, _FIX_INTERFACE if _BAD_INTERFACE in text else remedy)


def on_job(outcome: Json) -> Iterator[Finding]:
    error = outcome["error"]
    if outcome["result"] == "unfinished":
        yield Finding("warning", f"the test job ran out of time: {error}", MORE_TIME)
    elif outcome["result"] == "failed":
        remedies = (remedy for symptom, remedy in _REMEDY_BY_SYMPTOM.items() if symptom in error)
        yield Finding("error", f"a job fails with {error}", next(remedies, _SEE_THE_LOG))
    for label, reason in outcome["declined"].items():
        remedy = _REMEDY_BY_ENGINE.get(label.split()[0], _SEE_THE_LOG)
        yield Finding(
            "warning",
            f"a job falls back, because {label} was declined by {reason}",
            _GET_UCC if WITHOUT_UCC in reason else remedy,
        )


def on_paths(paths: list[Json]) -> Iterator[Finding]:
    for name in sorted({path["interface"] for path in paths if path["error"]}):
        tried = [path for path in paths if path["interface"] == name]
        failed = [path for path in tried if path["error"]]
        yield Finding(
            "note",
            f"{len(failed)} of {len(tried)} probes of {name} failed",
            f"If jobs should use {name}, check its routes, firewall and MTU. Otherwise keep it out "
            "of UCC_SAFE_INTERFACE, UCX_NET_DEVICES and the *_SOCKET_IFNAME variables.",
            [path["from"] for path in failed],
        )


def differences(records: dict[int, Json]) -> list[Json]:
    """Returns the properties that differ between ranks. None means unset or absent."""
    properties = {rank: _properties(record) for rank, record in records.items()}
    found = []
    for what in sorted({what for one in properties.values() for what in one}):
        ranks_by_value: dict[str | None, list[int]] = {}
        for rank, one in properties.items():
            ranks_by_value.setdefault(one.get(what), []).append(rank)
        if len(ranks_by_value) > 1:
            values = [{"value": value, "ranks": ranks} for value, ranks in ranks_by_value.items()]
            found.append({"what": what, "values": values})
    return found


def _properties(host: Json) -> dict[str, str]:
    properties = {
        **{name: one["version"] for name, one in host["software"].items()},
        **{name: one["value"] for name, one in host["settings"].items()},
        **host["environment"],
        **{
            f"the limit on {name.replace('_', ' ')}": "unlimited" if limit is None else limit
            for name, limit in host["limits"].items()
        },
        # Only the largest, because containers add different interfaces on each host.
        "the largest MTU": max(
            (one["mtu"] for one in host["interfaces"] if not one["loopback"]), default=None
        ),
        "the instruction set": host["instruction_set"],
        "the list of GPUs": ", ".join(gpu["name"] for gpu in host["gpus"]),
        "the list of RDMA ports": ", ".join(port["name"] for port in host["rdma_ports"]),
    }
    return {what: str(value) for what, value in properties.items() if value not in (None, "")}


def on_difference(difference: Json) -> Finding:
    values = [
        f"{'none' if one['value'] is None else one['value']} on {name_ranks(one['ranks'])}"
        for one in difference["values"]
    ]
    text = f"{difference['what']} differs: {'; '.join(values)}"
    return Finding("warning", text, "Make it the same everywhere, unless that is intended.")
