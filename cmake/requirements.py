"""The requirements that depend on the machine: what the build needs, and what the wheel does."""

import importlib.metadata
import os

from packaging.requirements import Requirement

from build_error import BuildError
from find_torch import find_torch
from find_ucc import find_ucc, wants_ucc
from provision_ucc import RATTLER_REQUIREMENT, conda_client

TORCH_REQUIREMENT = "torch>=2.11,<2.15"


def build_requirements() -> list[str]:
    """Returns what this machine lacks for a build."""
    needed = []
    torch = find_torch()
    if torch is None:
        needed.append(TORCH_REQUIREMENT)
    elif not Requirement(TORCH_REQUIREMENT).specifier.contains(torch.version, prereleases=True):
        # Otherwise pip would let us build against this torch, and then replace it.
        raise BuildError(
            f"{torch.root} is torch {torch.version}, and we need {TORCH_REQUIREMENT}. "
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

    The user's own torch is never replaced, so the range stays wide. Where there was none, the
    installer is held to the one that it fetched for the build.
    """
    torch = find_torch()
    if torch is not None and torch.only_for_this_build:
        return [f"torch=={importlib.metadata.version('torch')}"]
    return [TORCH_REQUIREMENT]
