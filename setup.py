"""Hands the extension to CMake. Everything that is static is in pyproject.toml."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT / "cmake"))

from find_torch import find_torch  # noqa: E402


def job_count() -> int:
    """Returns how many compilers to run at once. Each can take 2 GiB on torch's headers."""
    for name in ("MAX_JOBS", "CMAKE_BUILD_PARALLEL_LEVEL"):
        if asked := os.environ.get(name, "").strip():
            if not asked.isdecimal() or int(asked) == 0:
                sys.exit(f"ucc_safe: {name} is {asked!r}; it takes a positive number")
            return int(asked)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(len(os.sched_getaffinity(0)), memory >> 31, 16))


def tool(name: str) -> str:
    """Returns the path of a build tool, even in an environment that was not activated."""
    path = shutil.which(name) or shutil.which(name, path=os.path.dirname(sys.executable))
    if path is None:
        sys.exit(f"ucc_safe: the build needs {name}; run: pip install {name}")
    return path


def cmake(*arguments: str) -> None:
    """Runs CMake, which explains its own failures."""
    if subprocess.run([tool("cmake"), *arguments], check=False).returncode != 0:
        sys.exit("ucc_safe: the build failed; the cause is above")


class CMakeBuild(build_ext):
    """Puts the extension, the record of its build and any bundled UCC into the package."""

    def run(self) -> None:
        """Builds in UCC_SAFE_BUILD_DIR, else in a folder that no earlier build has touched."""
        jobs = job_count()
        prefix = Path(self.get_ext_fullpath("ucc_safe._C")).resolve().parents[1]
        settings = [
            "-UUC[CX]_*",  # A kept folder forgets these, and takes them from the environment again.
            f"-DCMAKE_BUILD_TYPE={os.environ.get('CMAKE_BUILD_TYPE', '')}",
            f"-DCMAKE_MAKE_PROGRAM={tool('ninja')}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-DUCC_SAFE_TORCH={find_torch() or ''}",
        ]
        with tempfile.TemporaryDirectory(prefix="ucc_safe-") as scratch:
            folder = os.environ.get("UCC_SAFE_BUILD_DIR") or scratch
            cmake("-S", str(ROOT), "-B", folder, "-G", "Ninja", *settings)
            cmake("--build", folder, "--parallel", str(jobs))
            cmake("--install", folder, "--prefix", str(prefix))


setup(ext_modules=[Extension("ucc_safe._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
