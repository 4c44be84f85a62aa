"""The build-time and run-time requirements that depend on the machine."""

import importlib.metadata
import os
import sys

from packaging.requirements import Requirement

from find_torch import find_torch
from find_ucc import find_ucc, wants_ucc
from provision_ucc import RATTLER_REQUIREMENT, conda_client

TORCH_REQUIREMENT = "torch>=2.11,<2.15"


def build_requirements(config_settings: object = None) -> list[str]:
    """Returns what to add to the build requirements in pyproject.toml."""
    if sys.platform != "linux":
        sys.exit("ucc_safe: UCC runs only on Linux")
    needed = []
    torch = find_torch()
    if torch is None:
        needed.append(TORCH_REQUIREMENT)
    elif not Requirement(TORCH_REQUIREMENT).specifier.contains(torch.version, prereleases=True):
        # Otherwise pip would let us build against this torch, and then replace it.
        sys.exit(
            f"ucc_safe: {torch.root} is torch {torch.version}, and we need {TORCH_REQUIREMENT}. "
            f"Install one first: pip install '{TORCH_REQUIREMENT}'"
        )
    if not wants_ucc(os.environ.get("UCC_SAFE_WITH_UCC", "")):
        return needed
    homes = os.environ.get("UCC_HOME", ""), os.environ.get("UCX_HOME", "")
    if find_ucc(*homes, say=lambda _: None) is None and conda_client() is None:
        needed.append(RATTLER_REQUIREMENT)
    return needed


def runtime_requirements() -> list[str]:
    """Returns the wheel's dependencies.

    With the user's own torch, the range stays wide so that it is not replaced. If the installer
    fetched torch for the build, that version is pinned.
    """
    torch = find_torch()
    if torch is not None and torch.only_for_this_build:
        return [f"torch=={importlib.metadata.version('torch')}"]
    return [TORCH_REQUIREMENT]
