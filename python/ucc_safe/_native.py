"""Loads the C++ extension, and says what it was built with.

Importing this module loads neither torch nor the extension, and reads no file.
"""

import functools
import importlib
import os
import sys
from types import ModuleType
from typing import TypedDict

_PACKAGE_DIR = os.path.dirname(os.path.abspath(__file__))

# In the order of loading. libucm cannot load alone, and comes with libucs.
_UCX_LIBRARIES = ("libucs.so.0", "libuct.so.0", "libucp.so.0")
_UCC_LIBRARY = "libucc.so.1"

WITHOUT_UCC = "ucc_safe was built with UCC_SAFE_WITH_UCC=OFF"


class BuildInfo(TypedDict):
    """What the build recorded. All paths are absolute."""

    torch_version: str
    torch_git_version: str
    ucc_source: str  # "bundled", "UCC_HOME", "conda", "system", or "none" with the next six empty
    ucc_version: str
    ucx_version: str
    ucc_home: str
    ucx_home: str
    ucc_lib_dir: str
    ucx_lib_dir: str
    # Why a bundled UCC lacks its CUDA plugins, if it does.
    cuda_plugins_omitted: str | None


def build_info() -> BuildInfo:
    """Returns the record of the build. Raises ImportError if there was no build."""
    import json

    try:
        with open(os.path.join(_PACKAGE_DIR, "_build_info.json"), encoding="utf-8") as file:
            info: BuildInfo = json.load(file)
    except (OSError, ValueError) as error:
        raise _unusable(f"ucc_safe in {_PACKAGE_DIR} is not built ({error})", None) from error
    for key in ("ucc_home", "ucx_home", "ucc_lib_dir", "ucx_lib_dir"):
        if info[key]:
            info[key] = os.path.join(_PACKAGE_DIR, info[key])  # The bundle's paths are relative.
    return info


def settings() -> dict[str, str]:
    """Returns the value that each UCC_SAFE_* setting has now."""
    return {row["name"]: row["value"] for row in load().settings()}


def ucc_libraries() -> list[str]:
    """Returns the paths of UCX's and UCC's libraries in loading order. They may not exist."""
    info = build_info()
    if info["ucc_source"] == "none":
        return []
    ucx = [os.path.join(info["ucx_lib_dir"], name) for name in _UCX_LIBRARIES]
    return [*ucx, os.path.join(info["ucc_lib_dir"], _UCC_LIBRARY)]


def why_no_cuda_plugins() -> str:
    """Returns "" if UCC and UCX have their CUDA plugins. Loads neither."""
    info = build_info()
    if info["ucc_source"] == "none":
        return WITHOUT_UCC
    if omitted := info["cuda_plugins_omitted"]:
        return f"its CUDA plugins were left out: {omitted}"
    plugins = (
        os.path.join(info["ucc_lib_dir"], "ucc", "libucc_mc_cuda.so"),
        os.path.join(info["ucx_lib_dir"], "ucx", "libuct_cuda.so.0"),
    )
    return next((f"there is no {path}" for path in plugins if not os.path.exists(path)), "")


@functools.cache
def load() -> ModuleType:
    """Returns ucc_safe._C. Raises ImportError, saying how to rebuild, if it cannot be used."""
    import torch.version

    # Check before loading: torch has no stable C++ ABI, so the extension could load and then crash.
    info = build_info()
    built, running = info["torch_version"], torch.version.__version__
    if built == running and info["torch_git_version"] != torch.version.git_version:
        built += f" (commit {info['torch_git_version'][:10]})"
        running += f" (commit {torch.version.git_version[:10]})"
    if built != running:
        raise _unusable(f"ucc_safe was built for torch {built}, but this is torch {running}", info)
    try:
        return importlib.import_module("ucc_safe._C")
    except ImportError as error:
        problem = f"the extension of ucc_safe, built for torch {built}, does not load ({error})"
        raise _unusable(problem, info) from error


def _unusable(problem: str, info: BuildInfo | None) -> ImportError:
    import shlex

    command = []
    if info is not None and info["ucc_source"] == "none":
        command.append("UCC_SAFE_WITH_UCC=OFF")
    if info is not None and info["ucc_source"] == "UCC_HOME":
        command.append(f"UCC_HOME={shlex.quote(info['ucc_home'])}")
        if info["ucx_home"] != info["ucc_home"]:
            command.append(f"UCX_HOME={shlex.quote(info['ucx_home'])}")
    pip = [sys.executable, "-m", "pip", "install"]
    if _installer_record("INSTALLER").strip() == "uv":  # Its environments have no pip.
        pip = ["uv", "pip", "install", "--python", sys.executable]
    source = _source()
    # Without --no-cache-dir, the wheel that was built for the other torch may be reinstalled.
    options = ["--force-reinstall", "--no-deps", "--no-cache-dir"]
    command.append(shlex.join([*pip, *options, *(source or ["."])]))
    where = "" if source else ", in a checkout of its source,"
    message = f"{problem}. Rebuild it{where} with:\n  {' '.join(command)}"
    return ImportError(message, name="ucc_safe._C")


def _installer_record(name: str) -> str:
    import importlib.metadata

    found = importlib.metadata.distributions(name="ucc_safe")
    return next((one.read_text(name) or "" for one in found), "")


def _source() -> list[str] | None:
    """Returns pip's arguments for the source that we were installed from, if it is still known."""
    import json
    from urllib.parse import unquote

    checkout = os.path.dirname(os.path.dirname(_PACKAGE_DIR))
    if os.path.isfile(os.path.join(checkout, "csrc", "python", "module.cpp")):
        return ["--editable", checkout]
    try:
        origin = json.loads(_installer_record("direct_url.json"))
        url: str = origin["url"]
    except (ValueError, KeyError):
        return None
    if vcs := origin.get("vcs_info"):
        return [f"{vcs['vcs']}+{url}@{vcs['commit_id']}"]
    if url.endswith(".whl"):  # It holds the same extension.
        return None
    if url.startswith("file://"):
        path = unquote(url.removeprefix("file://"))
        return [path] if os.path.exists(path) else None
    return [url]
