"""Builds the copy of UCC and UCX that ships in the wheel.

The bundle is a relocatable prefix: the libraries find each other through $ORIGIN, and their plugins
and settings by relative path. A wheel cannot hold symbolic links, so each file is stored under the
name that it is loaded by. libibverbs is left out, since it must match the machine's drivers.

The CUDA plugins use torch's CUDA runtime if they were built for it. Otherwise their own is bundled.
The two runtimes share the driver's contexts, and their symbols are versioned, so they do not clash.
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
    cuda = _select_cuda_plugins(cuda_plugins, torch_cuda_major)
    runtime = None
    if cuda.major not in (None, torch_cuda_major):
        pattern = f"targets/*/lib/libcudart.so.{cuda.major}"
        runtime = next((path for package in packages for path in package.glob(pattern)), None)
        if runtime is None:
            cuda = CudaPlugins(omitted=f"the channel lacks their runtime, CUDA {cuda.major}")

    shutil.rmtree(target, ignore_errors=True)
    for source, destination in libraries.items():
        if cuda.major is not None or source not in cuda_plugins:
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, destination)
            if strip:
                subprocess.run([strip, "--strip-unneeded", destination], check=True)
    if runtime:
        shutil.copy(runtime, target / "lib")  # Not stripped: its licence allows no changes.
    for package in packages:
        if any(path.is_relative_to(package) for path in (*libraries, runtime) if path):
            _copy_text_files(package, target)
    return cuda


def _select_cuda_plugins(plugins: list[Path], torch_major: int | None) -> CudaPlugins:
    """Selects all or none, since UCC's plugins and UCX's only work together."""
    if torch_major is None:
        return CudaPlugins(omitted="torch was built without CUDA")
    majors = {
        int(major)
        for plugin in plugins
        for major in re.findall(rb"libcudart\.so\.(\d+)", plugin.read_bytes())
    }
    if not majors:
        return CudaPlugins(omitted="the provisioned UCC has none")
    # A driver that supports torch's CUDA supports every older one too.
    if len(majors) > 1 or max(majors) > torch_major:
        needed = " and ".join(map(str, sorted(majors)))
        return CudaPlugins(omitted=f"they need CUDA {needed} and torch has CUDA {torch_major}")
    return CudaPlugins(major=max(majors))


def _copy_text_files(package: Path, target: Path) -> None:
    name = json.loads((package / "info" / "index.json").read_text())["name"]
    shutil.copytree(package / "info" / "licenses", target / "licenses" / name)
    # With its headers and versions the bundle can be a UCC_HOME; etc/ has UCX's tuning per CPU.
    for folder in ("etc/ucx", *(f"include/{folder}" for folder in HEADER_FOLDERS)):
        if (package / folder).is_dir():
            shutil.copytree(package / folder, target / folder)
    (target / "lib" / "pkgconfig").mkdir(exist_ok=True)
    for path in package.glob(f"lib/pkgconfig/{name}.pc"):
        shutil.copy(path, target / "lib" / "pkgconfig")
