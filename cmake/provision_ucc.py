"""Downloads conda packages, with the user's conda client or else with py-rattler."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

RATTLER_REQUIREMENT = "py-rattler>=0.30,<1"


def conda_client() -> str | None:
    """Returns the user's own conda client, which knows their mirrors and proxies."""
    return next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)


def provision(prefix: Path, channel: str, versions: dict[str, str]) -> dict[str, Path]:
    """Installs just the named packages into a new `prefix`, and returns where each was unpacked.

    Bundle the unpacked copies, not the installed ones. Installing patches the prefix into the
    libraries as a plugin path, and anyone could later put a library at that temporary path.
    """
    specs = [name + version for name, version in versions.items()]
    try:
        if client := conda_client():
            _install_with_client(client, prefix, channel, specs)
        else:
            asyncio.run(_install_with_rattler(prefix, channel, specs, set(versions)))
    except Exception as error:  # py-rattler's errors have no common base.
        sys.exit(
            f"ucc_safe: could not get UCC from {channel}:\n{error}\n"
            "Set UCC_SAFE_CHANNEL to a mirror of conda-forge, or UCC_HOME to an installed UCC.\n"
            "To build without the ucc engine, set UCC_SAFE_WITH_UCC=OFF."
        )
    records = (json.loads(path.read_text()) for path in prefix.glob("conda-meta/*.json"))
    return {record["name"]: Path(record["extracted_package_dir"]) for record in records}


def _install_with_client(client: str, prefix: Path, channel: str, specs: list[str]) -> None:
    command = [client, "create", "--yes", "--quiet", "--no-deps", "--prefix", str(prefix)]
    command += ["--override-channels", "--channel", channel, *specs]
    # Keeps the prefix out of the user's list of environments.
    environment = os.environ | {"CONDA_REGISTER_ENVS": "false", "MAMBA_REGISTER_ENVS": "false"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise RuntimeError(f"{client}: {(result.stdout + result.stderr).strip()}")


async def _install_with_rattler(
    prefix: Path, channel: str, specs: list[str], names: set[str]
) -> None:
    try:
        import rattler
    except ImportError:
        advice = f"pip install '{RATTLER_REQUIREMENT}'"
        raise RuntimeError(f"there is no micromamba, mamba or conda; run: {advice}") from None

    records = await rattler.solve(
        [channel], specs, virtual_packages=rattler.VirtualPackage.detect()
    )
    wanted = [record for record in records if record.name.normalized in names]
    await rattler.install(wanted, prefix, show_progress=False)
