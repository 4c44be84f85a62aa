"""Reads what is installed and set on this host. Each function returns part of a host's record."""

import contextlib
import importlib.metadata
import os
import platform
import re
import resource
import socket
import sys
from pathlib import Path

from .. import _native
from .report import Json

_LIBRARY_SETTING = re.compile(r"(UCX|UCC|NCCL|GLOO)_(?!SAFE_)")


def system() -> Json:
    identity = [_read("/proc/sys/kernel/random/boot_id")]
    with contextlib.suppress(OSError):
        identity.append(os.readlink("/proc/self/ns/net"))
    return {
        "name": socket.gethostname(),
        "id": " ".join(identity),
        "software": {
            "python": {"version": platform.python_version(), "path": sys.executable},
            "ucc_safe": {"version": _own_version(), "path": str(Path(_native.__file__).parent)},
        },
        "dev_shm": _dev_shm(),
        "limits": {
            "descriptors": _limit(resource.RLIMIT_NOFILE),
            "locked_memory": _limit(resource.RLIMIT_MEMLOCK),
        },
        "rdma_ports": [
            {"name": f"{port.parents[1].name}:{port.name}", "state": _read(port / "state")}
            for port in sorted(Path("/sys/class/infiniband").glob("*/ports/*"))
        ],
        "environment": {
            name: value
            for name, value in sorted(os.environ.items())
            if _LIBRARY_SETTING.match(name)
        },
        # Filled in by later steps.
        "build": None,
        "instruction_set": None,
        "interfaces": [],
        "settings": {},
        "transports": [],
        "gpus": [],
        "engines": {},
    }


def interfaces() -> list[Json]:
    return [
        one | {"mtu": int(_read(f"/sys/class/net/{one['name']}/mtu") or 0)}
        for one in _native.load().interfaces()
    ]


def settings() -> Json:
    rows = _native.load().settings()
    return {row["name"]: {"value": row["value"], "default": row["default"]} for row in rows}


def has_ucc(host: Json) -> bool:
    return (host["build"] or {}).get("ucc_source") != "none"


def ucc() -> tuple[Json, list[str], str]:
    """Returns software, transports and unused ports. Call it in a child, as UCX has threads."""
    native = _native.load()
    native.locate_ucc(_native.ucc_libraries())
    found = native.describe_ucc()
    software = {
        name: {"version": found[f"{name}_version"], "path": found[f"{name}_path"]}
        for name in ("ucc", "ucx")
    }
    return software, found["transports"].split(), found["unused_rdma_ports"]


def gpus() -> list[Json]:
    """Call it in a child: it initializes the GPU driver, which does not survive a fork."""
    import torch

    return [
        {"type": kind, "name": module.get_device_name(index)}
        for kind, module in (("cuda", torch.cuda), ("xpu", torch.xpu))
        if module.is_available()
        for index in range(module.device_count())
    ]


def _own_version() -> str:
    try:
        return importlib.metadata.version("ucc_safe")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _dev_shm() -> Json | None:
    try:
        space = os.statvfs("/dev/shm")
    except OSError:
        return None
    return {"size": space.f_blocks * space.f_frsize, "free": space.f_bavail * space.f_frsize}


def _limit(kind: int) -> int | None:
    soft, _ = resource.getrlimit(kind)
    return None if soft == resource.RLIM_INFINITY else soft


def _read(path: str | Path) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""
