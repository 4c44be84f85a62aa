"""setuptools' build backend, with build requirements that depend on the machine."""

import os
import sys

from setuptools.build_meta import *  # noqa: F403

from find_torch import find_torch
from find_ucc import find_ucc, wants_ucc
from provision_ucc import RATTLER_REQUIREMENT, conda_client


def _build_requirements(config_settings: object = None) -> list[str]:
    if sys.platform != "linux":
        sys.exit("ucc_safe: UCC runs only on Linux")
    # Unbounded, like the package's own requirement, so that both resolve to the same torch.
    needed = [] if find_torch() else ["torch"]
    if wants_ucc(os.environ.get("UCC_SAFE_WITH_UCC", "")):
        installed = find_ucc(os.environ.get("UCC_HOME", ""), os.environ.get("UCX_HOME", ""))
        if not installed and not conda_client():
            needed.append(RATTLER_REQUIREMENT)
    return needed


get_requires_for_build_wheel = get_requires_for_build_editable = _build_requirements
