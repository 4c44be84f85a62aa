"""Finds the torch that the extension will run with, without importing it."""

import glob
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

# The folders in which pip, build and uv put the requirements of an isolated build.
_BUILD_ENVIRONMENT = re.compile(r"/(pip-)?build-env-|/builds-v\d+/")

_PROBE = """
import importlib.util, sys, sysconfig
if sysconfig.get_config_var("SOABI") == sys.argv[1]:
    print(importlib.util.find_spec("torch").origin)
"""


def find_torch() -> Path | None:
    """Returns the folder of the importable torch, else of the one that build isolation hides."""
    spec = importlib.util.find_spec("torch")
    if spec and spec.origin:
        return Path(spec.origin).parent
    # -E ignores the variables that pip isolates with. Unlike -I, it keeps the user's site.
    command = [_target_python(), "-E", "-c", _PROBE, sysconfig.get_config_var("SOABI")]
    probe = subprocess.run(command, capture_output=True, text=True, check=False, cwd="/")
    found = re.search(r"^(.+)/__init__\.py$", probe.stdout, re.MULTILINE)
    return Path(found[1]) if found else None


def _target_python() -> str:
    """Returns the interpreter of the environment that is being installed into."""
    if not _BUILD_ENVIRONMENT.search(sys.prefix):
        return sys.executable  # pip builds with that interpreter.
    # uv does not name its target, but holds a lock file in it, if it is a virtual environment.
    for file in map(Path, map(os.path.realpath, glob.glob(f"/proc/{os.getppid()}/fd/*"))):
        if file.name == ".lock" and file.with_name("pyvenv.cfg").exists():
            return str(file.parent / "bin/python")
    activated = (folder for folder in os.get_exec_path() if not _BUILD_ENVIRONMENT.search(folder))
    return shutil.which("python3", path=os.pathsep.join(activated)) or sys.executable
