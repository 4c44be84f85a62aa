"""Finds the torch that the extension will run with, without importing it."""

import importlib.util
import os
import re
import runpy
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

# The folders in which pip, build and uv put the requirements of an isolated build.
_BUILD_ENVIRONMENT = re.compile(r"/(pip-)?build-env-|/builds-v\d+/")

_PROBE = """
import importlib.util, sys, sysconfig
spec = importlib.util.find_spec("torch")
if spec and spec.origin and sysconfig.get_config_var("SOABI") == sys.argv[1]:
    print(spec.origin)
"""


@dataclass(frozen=True)
class Torch:
    """An installed torch package."""

    root: Path
    version: str
    git_version: str
    cuda_major: int | None

    @property
    def only_for_this_build(self) -> bool:
        """Whether the installer fetched it into an isolated build environment."""
        return _BUILD_ENVIRONMENT.search(str(self.root)) is not None


def find_torch() -> Torch | None:
    """Returns the torch that is importable here, else the one that build isolation hides."""
    spec = importlib.util.find_spec("torch")
    if spec is not None and spec.origin is not None:
        return _describe(Path(spec.origin).parent)
    for python in _user_interpreters():
        # -E ignores the variables that pip isolates with. Unlike -I, it keeps the user's site.
        command = [python, "-E", "-c", _PROBE, sysconfig.get_config_var("SOABI")]
        probe = subprocess.run(command, capture_output=True, text=True, check=False, cwd="/")
        if probe.returncode == 0 and probe.stdout.strip():
            return _describe(Path(probe.stdout.splitlines()[-1]).parent)
    return None


def _user_interpreters() -> Iterator[str]:
    """Yields the interpreter of the environment that is being installed into, if it is known."""
    if not _BUILD_ENVIRONMENT.search(sys.prefix):
        yield sys.executable  # pip builds with that interpreter.
        return
    # build and uv make an interpreter of their own; the activated one is next on PATH.
    for folder in os.get_exec_path():
        python = os.path.join(folder, "python3")
        if not _BUILD_ENVIRONMENT.search(python) and os.access(python, os.X_OK):
            yield python
            return


def _describe(root: Path) -> Torch:
    facts = runpy.run_path(str(root / "version.py"))
    cuda_major = int(facts["cuda"].split(".")[0]) if facts["cuda"] else None
    return Torch(root, facts["__version__"], facts["git_version"], cuda_major)
