"""setuptools' build backend, with build requirements that depend on the machine."""

from setuptools.build_meta import *  # noqa: F403

from requirements import build_requirements

get_requires_for_build_wheel = get_requires_for_build_editable = build_requirements
