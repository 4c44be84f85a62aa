"""Finds a UCC that is already installed, with the UCX that goes with it."""

import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

Version = tuple[int, ...]

# An older UCX can choose a network interface that has no route, and UCC then reports success
# with wrong data.
OLDEST_UCX: Version = (1, 20, 1)
# The engine relies on internals of UCC, such as its log hook, that were checked in 1.8.
OLDEST_UCC: Version = (1, 8)

SYSTEM_PREFIXES = ("/opt/hpcx/ucc", "/opt/ucc", "/usr/local/ucc", "/usr/local", "/usr")


@dataclass(frozen=True)
class Package:
    """The headers and libraries of either UCC or UCX."""

    include: Path
    lib: Path
    version: Version


@dataclass(frozen=True)
class Installation:
    """A UCC and its UCX. `source` is "UCC_HOME", "conda", "system" or "bundled"."""

    source: str
    ucc: Package
    ucx: Package

    def too_old(self, assume_patched: bool = False) -> str | None:
        """Says which of the two is too old. With `assume_patched`, 1.20 passes for 1.20.1."""
        for name, package, oldest in (("UCX", self.ucx, OLDEST_UCX), ("UCC", self.ucc, OLDEST_UCC)):
            if package.version < (oldest[: len(package.version)] if assume_patched else oldest):
                found = f"{name} {dotted(package.version)} in {package.lib}"
                return f"{found} is older than {dotted(oldest)}"
        return None


def dotted(version: Version) -> str:
    """Writes (1, 8, 0) as 1.8.0."""
    return ".".join(map(str, version))


def wants_ucc(setting: str) -> bool:
    """Reads the value of UCC_SAFE_WITH_UCC."""
    if setting.upper() in ("0", "OFF", "NO", "FALSE"):
        return False
    if setting.upper() in ("", "1", "ON", "YES", "TRUE"):
        return True
    sys.exit(f"ucc_safe: UCC_SAFE_WITH_UCC is {setting!r}; it takes ON or OFF")


def find_ucc(ucc_home: str, ucx_home: str, say: Callable[[str], object]) -> Installation | None:
    """Returns the installation that `ucc_home` names, else the first good one on this machine."""
    if ucc_home:
        named = _named_installation(ucc_home, ucx_home)
        if problem := named.too_old(assume_patched=True):
            sys.exit(
                f"ucc_safe: {problem}. Name a newer one in UCC_HOME or UCX_HOME, unset UCC_HOME "
                "to have UCC found or provisioned, or set UCC_SAFE_WITH_UCC=OFF."
            )
        return named
    for source, prefix in _prefixes():
        if found := installation_at(prefix, source):
            problem = found.too_old()
            if problem is None:
                return found
            say(f"skipping the UCC in {prefix}: {problem}")
    return None


def installation_at(prefix: Path, source: str) -> Installation | None:
    """Returns the UCC under `prefix`, with the UCX in that prefix or, as in HPC-X, beside it."""
    ucc = _ucc_at(prefix)
    ucx = ucc and _ucx_near(prefix)
    return Installation(source, ucc, ucx) if ucc and ucx else None


def _named_installation(ucc_home: str, ucx_home: str) -> Installation:
    prefix = Path(ucc_home).absolute()
    if _ucc_at(prefix / "ucc"):  # The root of HPC-X.
        prefix /= "ucc"
    ucc = _ucc_at(prefix)
    if ucc is None:
        sys.exit(
            f"ucc_safe: UCC_HOME is {ucc_home}, which lacks include/ucc/api/ucc_version.h or "
            "lib/libucc.so.1. Correct it, or unset it to have UCC found or provisioned."
        )
    ucx = _ucx_at(Path(ucx_home).absolute()) if ucx_home else _ucx_near(prefix)
    if ucx is None:
        where = f"UCX_HOME, {ucx_home}" if ucx_home else f"or beside UCC_HOME, {ucc_home}"
        sys.exit(
            f"ucc_safe: there is no UCX in {where}. Set UCX_HOME to the prefix that holds "
            "include/ucp/api/ucp_version.h and lib/libucp.so.0."
        )
    return Installation("UCC_HOME", ucc, ucx)


def _prefixes() -> Iterator[tuple[str, Path]]:
    # An environment's interpreter can be run without activating it.
    for prefix in dict.fromkeys((os.environ.get("CONDA_PREFIX"), sys.base_prefix)):
        if prefix and Path(prefix, "conda-meta").is_dir():
            yield "conda", Path(prefix)
    for prefix in dict.fromkeys((os.environ.get("HPCX_UCC_DIR"), *SYSTEM_PREFIXES)):
        if prefix:
            yield "system", Path(prefix)


def _ucx_near(prefix: Path) -> Package | None:
    return _ucx_at(prefix) or _ucx_at(prefix.parent / "ucx")


def _ucc_at(prefix: Path) -> Package | None:
    return _package_at(prefix, "ucc/api/ucc_version.h", "libucc.so.1", "ucc.pc")


def _ucx_at(prefix: Path) -> Package | None:
    return _package_at(prefix, "ucp/api/ucp_version.h", "libucp.so.0", "ucx.pc")


def _package_at(prefix: Path, header: str, library: str, pkgconfig: str) -> Package | None:
    include = prefix / "include"
    if not os.path.isfile(include / header):
        return None
    for folder in ("lib", "lib64", f"lib/{sysconfig.get_config_var('MULTIARCH')}"):
        lib = prefix / folder
        if os.path.isfile(lib / library):
            return Package(include, lib, _version(lib / "pkgconfig" / pkgconfig, include / header))
    return None


def _version(pkgconfig: Path, header: Path) -> Version:
    # Prefer pkg-config's version, since UCX's header has no patch level.
    if pkgconfig.is_file() and (
        match := re.search(r"^Version: *(\d+(?:\.\d+)*)", pkgconfig.read_text(), re.MULTILINE)
    ):
        return tuple(map(int, match[1].split(".")))
    return tuple(map(int, re.findall(r"_API_(?:MAJOR|MINOR) +(\d+)", header.read_text())))
