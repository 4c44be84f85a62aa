"""Downloads the conda packages of UCC, UCX and the CUDA runtime that they were built for."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

from find_ucc import OLDEST_UCX, dotted

_PLATFORM = {"x86_64": "64"}.get(os.uname().machine, os.uname().machine)
# The package cuda-cudart holds only links to this one's files.
CUDA_RUNTIME = f"cuda-cudart_linux-{_PLATFORM}"
PACKAGES = ("ucc", "ucx", CUDA_RUNTIME)
_WITHOUT_UCC = "To build without the ucc engine, set UCC_SAFE_WITH_UCC=OFF."
RATTLER_REQUIREMENT = "py-rattler>=0.30,<1"


def conda_client() -> str | None:
    """Returns the user's own conda client, which knows their mirrors and proxies."""
    return next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)


def provision(prefix: Path, channel: str, cuda_major: int | None) -> list[Path]:
    """Installs the packages into a new `prefix`, and returns where each was unpacked.

    Bundle the unpacked copies, not the installed ones. Installing patches the prefix into libucs
    as a plugin path, and anyone could later put a library at that temporary path.
    """
    specs = ["ucc=1.8", f"ucx>={dotted(OLDEST_UCX)}"]
    if cuda_major is not None:
        # One CUDA version for all packages: torch's if the channel has it, else an older one.
        specs += [f"cuda-version<{cuda_major + 1}", CUDA_RUNTIME]
    shutil.rmtree(prefix, ignore_errors=True)
    if client := conda_client():
        _install_with_client(client, prefix, channel, specs)
    else:
        _install_with_rattler(prefix, channel, specs)
    records = (json.loads(path.read_text()) for path in prefix.glob("conda-meta/*.json"))
    unpacked = {record["name"]: Path(record["extracted_package_dir"]) for record in records}
    return [unpacked[name] for name in PACKAGES if name in unpacked]


def _install_with_client(client: str, prefix: Path, channel: str, specs: list[str]) -> None:
    command = [client, "create", "--yes", "--quiet", "--no-deps", "--prefix", str(prefix)]
    command += ["--override-channels", "--channel", channel, *specs]
    # Keeps the prefix out of the user's list of environments.
    environment = os.environ | {"CONDA_REGISTER_ENVS": "false", "MAMBA_REGISTER_ENVS": "false"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        _fail(client, channel, (result.stdout + result.stderr).strip())


def _install_with_rattler(prefix: Path, channel: str, specs: list[str]) -> None:
    try:
        import rattler
    except ImportError:
        sys.exit(
            "ucc_safe: found no UCC, and no micromamba, mamba or conda to download it with. "
            f"Set UCC_HOME, or run: pip install '{RATTLER_REQUIREMENT}'\n{_WITHOUT_UCC}"
        )

    async def install() -> None:
        machine = rattler.VirtualPackage.detect()
        records = await rattler.solve([channel], specs, virtual_packages=machine)
        wanted = [record for record in records if record.name.normalized in PACKAGES]
        await rattler.install(wanted, prefix, show_progress=False)

    try:
        asyncio.run(install())
    except Exception as error:  # Its errors have no common base.
        _fail("py-rattler", channel, str(error))


def _fail(tool: str, channel: str, cause: str) -> NoReturn:
    sys.exit(
        f"ucc_safe: {tool} could not get UCC from {channel}:\n{cause}\n"
        "Set UCC_SAFE_CHANNEL to a mirror of conda-forge, or UCC_HOME to an installed UCC.\n"
        + _WITHOUT_UCC
    )
