"""Finds a UCC that is already installed, with the UCX that goes with it."""

import itertools
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

# The engine relies on internals of UCC, such as its log hook, that were checked in 1.8.
# An older UCX aborts the process when an RDMA link is lost.
OLDEST = {"UCC": "1.8", "UCX": "1.22"}

# For each, the header that has its version, and its main library.
_FILES = {
    "UCC": ("include/ucc/api/ucc_version.h", "libucc.so.1"),
    "UCX": ("include/uct/api/version.h", "libucp.so.0"),
}
_LIB_FOLDERS = ("lib", "lib64", f"lib/{sysconfig.get_config_var('MULTIARCH')}")
_SYSTEM_PREFIXES = ("/opt/hpcx/ucc", "/opt/ucc", "/usr/local/ucc", "/usr/local", "/usr")


@dataclass(frozen=True)
class Package:
    """The headers and libraries of either UCC or UCX."""

    name: str
    version: str
    home: Path
    lib: Path

    def __str__(self) -> str:
        return f"{self.name} {self.version} in {self.lib}"


@dataclass(frozen=True)
class Installation:
    """A UCC and its UCX. `source` is "UCC_HOME", "conda", "system" or "bundled"."""

    source: str
    ucc: Package
    ucx: Package


def say(message: str) -> None:
    """Prints a status line in CMake's format."""
    print(f"-- ucc_safe: {message}", flush=True)


def release(version: str) -> tuple[int, ...]:
    """Returns the major and minor number of a version."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def wants_ucc(setting: str) -> bool:
    """Reads the value of UCC_SAFE_WITH_UCC."""
    if setting.upper() in ("0", "OFF", "NO", "FALSE"):
        return False
    if setting.upper() in ("", "1", "ON", "YES", "TRUE"):
        return True
    sys.exit(f"ucc_safe: UCC_SAFE_WITH_UCC is {setting!r}; it takes ON or OFF")


def find_ucc(ucc_home: str, ucx_home: str) -> Installation | None:
    """Returns the installation that `ucc_home` names, else the first good one on this machine."""
    if ucc_home:
        return _named_installation(ucc_home, ucx_home)
    for source, prefix in _prefixes():
        if found := installation_at(prefix, source):
            if not (problem := _too_old(found.ucx, found.ucc)):
                return found
            say(f"skipping the UCC in {prefix}: {problem}")
    return None


def installation_at(prefix: Path, source: str) -> Installation | None:
    """Returns the UCC under `prefix`, with the UCX in that prefix or, as in HPC-X, beside it."""
    ucc, ucx = _package_in("UCC", prefix), _package_in("UCX", prefix, prefix.parent / "ucx")
    return Installation(source, ucc, ucx) if ucc and ucx else None


def _named_installation(ucc_home: str, ucx_home: str) -> Installation:
    ucc = _package_in("UCC", Path(ucc_home, "ucc"), Path(ucc_home))  # The first is for HPC-X.
    if ucc is None:
        sys.exit(
            f"ucc_safe: UCC_HOME is {ucc_home}, which lacks {' or '.join(_FILES['UCC'])}. "
            "Correct it, or unset it to have UCC found or provisioned."
        )
    prefixes = [Path(ucx_home)] if ucx_home else [ucc.home, ucc.home.parent / "ucx"]
    ucx = _package_in("UCX", *prefixes)
    if ucx is None:
        sys.exit(
            f"ucc_safe: there is no UCX in {' or '.join(map(str, prefixes))}. "
            f"Set UCX_HOME to the prefix that holds {' and '.join(_FILES['UCX'])}."
        )
    if problem := _too_old(ucx, ucc):
        sys.exit(
            f"ucc_safe: {problem}. Name a newer one in UCC_HOME or UCX_HOME, unset UCC_HOME "
            "to have UCC found or provisioned, or set UCC_SAFE_WITH_UCC=OFF."
        )
    return Installation("UCC_HOME", ucc, ucx)


def _prefixes() -> Iterator[tuple[str, Path]]:
    # An environment's interpreter can be run without activating it.
    for prefix in dict.fromkeys((os.environ.get("CONDA_PREFIX"), sys.base_prefix)):
        if prefix and Path(prefix, "conda-meta").is_dir():
            yield "conda", Path(prefix)
    for prefix in dict.fromkeys((os.environ.get("HPCX_UCC_DIR"), *_SYSTEM_PREFIXES)):
        if prefix:
            yield "system", Path(prefix)


def _package_in(name: str, *prefixes: Path) -> Package | None:
    header, library = _FILES[name]
    for home, lib in itertools.product(map(Path.absolute, prefixes), _LIB_FOLDERS):
        if os.path.isfile(home / header) and os.path.isfile(home / lib / library):
            version = re.search(r'_VER\w+_STRING\s+"([\d.]+)', (home / header).read_text())
            return Package(name, version[1] if version else "0", home, home / lib)
    return None


def _too_old(*packages: Package) -> str | None:
    for package in packages:
        if release(package.version) < release(OLDEST[package.name]):
            return f"{package} is older than {OLDEST[package.name]}"
    return None
