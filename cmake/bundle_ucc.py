"""Lays out the copy of UCC and UCX that travels in the wheel.

The bundle is a prefix of its own: the libraries find each other through $ORIGIN, and their plugins
and settings by their place. A wheel holds no symbolic links, so each file is stored under the one
name that it is loaded by. What the InfiniBand and CUDA plugins link to is left out: libibverbs
must match the machine's drivers, and the CUDA runtime must be torch's.
"""

import json
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

HEADER_FOLDERS = ("ucc", "ucm", "ucp", "ucs", "uct")

_LIBRARIES = (
    "lib/libuc[mpst].so.0",
    "lib/libucc.so.1",
    "lib/ucx/libuc[mpst]_*.so.0",
    "lib/ucc/libucc_*.so",
)
_CUDA_PLUGIN = re.compile(r"_(cuda|nccl|gda)[_.]")


@dataclass(frozen=True)
class CudaPlugins:
    """The CUDA major version that the bundled plugins need, or why none are bundled."""

    major: int | None = None
    omitted: str | None = None


def bundle(
    packages: list[Path], target: Path, torch_cuda_major: int | None, strip: str
) -> CudaPlugins:
    """Copies what is needed of the unpacked conda `packages` to a new folder, `target`."""
    libraries = {
        path: target / path.relative_to(package)
        for package in packages
        for pattern in _LIBRARIES
        for path in package.glob(pattern)
    }
    cuda_plugins = [path for path in libraries if _CUDA_PLUGIN.search(path.name)]
    cuda = _judge_cuda_plugins(cuda_plugins, torch_cuda_major)

    shutil.rmtree(target, ignore_errors=True)
    for source, destination in libraries.items():
        if cuda.major is not None or source not in cuda_plugins:
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, destination)
            if strip:
                subprocess.run([strip, "--strip-unneeded", destination], check=True)
    for package in packages:
        _copy_text_files(package, target)
    return cuda


def _judge_cuda_plugins(plugins: list[Path], torch_major: int | None) -> CudaPlugins:
    """Takes all or none, since UCC's plugins and UCX's only work together."""
    if torch_major is None:
        return CudaPlugins(omitted="torch was built without CUDA")
    majors = {
        int(major)
        for plugin in plugins
        for major in re.findall(rb"libcudart\.so\.(\d+)", plugin.read_bytes())
    }
    if not majors:
        return CudaPlugins(omitted="the provisioned UCC has none")
    if others := majors - {torch_major}:
        return CudaPlugins(omitted=f"they need CUDA {min(others)} and torch has CUDA {torch_major}")
    return CudaPlugins(major=torch_major)


def _copy_text_files(package: Path, target: Path) -> None:
    name = json.loads((package / "info" / "index.json").read_text())["name"]
    shutil.copytree(package / "info" / "licenses", target / "licenses" / name)
    # With its headers and versions the bundle can be a UCC_HOME; etc/ has UCX's tuning per CPU.
    for folder in ("etc/ucx", *(f"include/{folder}" for folder in HEADER_FOLDERS)):
        if (package / folder).is_dir():
            shutil.copytree(package / folder, target / folder)
    (target / "lib" / "pkgconfig").mkdir(exist_ok=True)
    shutil.copy(package / "lib" / "pkgconfig" / f"{name}.pc", target / "lib" / "pkgconfig")
