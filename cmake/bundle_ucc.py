"""Builds the copy of UCC and UCX that ships in the wheel.

The bundle is a relocatable prefix: the libraries find each other through $ORIGIN, and their plugins
and settings by relative path. A wheel cannot hold symbolic links, so each file is stored under the
name that it is loaded by.

The CUDA plugins use torch's CUDA runtime if they were built for it. Otherwise their own is bundled.
The two runtimes share the driver's contexts, and their symbols are versioned, so they do not clash.
"""

import os
import re
import shutil
import subprocess
from pathlib import Path

from bundle_rdma import bundle_rdma
from find_ucc import OLDEST

HEADER_FOLDERS = ("ucc", "ucm", "ucp", "ucs", "uct")
PLUGINS_CUDA = 12  # What conda-forge builds UCC 1.8 for.

_PLATFORM = {"x86_64": "64"}.get(os.uname().machine, os.uname().machine)
_CUDA_RUNTIME = f"cuda-cudart_linux-{_PLATFORM}"  # cuda-cudart holds only links to its files.
_CUDA_PLUGIN = re.compile(r"_(cuda|nccl|gda)[_.]")
_LIBRARIES = {
    "ucc": ("lib/libucc.so.1", "lib/ucc/libucc_*.so"),
    "ucx": ("lib/libuc[mpst].so.0", "lib/ucx/libuc[mpst]_*.so.0"),
}


def packages_for(torch_cuda: int) -> dict[str, str]:
    """Returns the conda packages to bundle for torch's major version of CUDA, or 0 for none."""
    versions = {"ucc": "=1.8", "ucx": f">={OLDEST['UCX']}", "rdma-core": "", "libnl": ""}
    if torch_cuda >= PLUGINS_CUDA:  # A driver that supports torch's CUDA supports older ones.
        versions["cuda-version"] = f"={PLUGINS_CUDA}"
    if torch_cuda > PLUGINS_CUDA:
        versions[_CUDA_RUNTIME] = ""
    return versions


def bundle(packages: dict[str, Path], target: Path, compiler: str, strip: str) -> None:
    """Copies what is needed of the unpacked `packages` to a new folder, `target`."""
    with_cuda = packages.pop("cuda-version", None)
    for name, package in packages.items():
        shutil.copytree(package / "info/licenses", target / "licenses" / name)
    for name, patterns in _LIBRARIES.items():
        package = packages[name]
        for source in (path for pattern in patterns for path in package.glob(pattern)):
            if with_cuda or not _CUDA_PLUGIN.search(source.name):
                destination = target / source.relative_to(package)
                destination.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source, destination)
        # With its headers the bundle can be a UCC_HOME; etc/ has UCX's tuning for each CPU.
        for folder in ("etc/ucx", *(f"include/{folder}" for folder in HEADER_FOLDERS)):
            if (package / folder).is_dir():
                shutil.copytree(package / folder, target / folder)
    bundle_rdma(packages["rdma-core"], packages["libnl"], target / "lib", compiler)
    if os.path.isfile(strip):
        subprocess.run([strip, "--strip-unneeded", *target.glob("lib/**/*.so*")], check=True)
    if runtime := packages.get(_CUDA_RUNTIME):  # Not stripped: its licence allows no changes.
        shutil.copy(
            next(runtime.glob(f"targets/*/lib/libcudart.so.{PLUGINS_CUDA}")), target / "lib"
        )
