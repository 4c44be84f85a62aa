"""setuptools' build backend, with build requirements that depend on the machine."""

import sys

from setuptools.build_meta import (
    build_editable,
    build_sdist,
    build_wheel,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

from build_error import BuildError
from requirements import build_requirements

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]


def get_requires_for_build_wheel(config_settings: object = None) -> list[str]:
    """Returns what to add to the requirements in pyproject.toml."""
    if sys.platform != "linux":
        sys.exit("ucc_safe: UCC runs only on Linux")
    try:
        return build_requirements()
    except BuildError as error:
        sys.exit(f"ucc_safe: {error}")


get_requires_for_build_editable = get_requires_for_build_wheel
