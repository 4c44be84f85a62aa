"""Run by CMake: finds torch, finds or downloads UCC, and records what it chose.

The output folder gets found.cmake for the build, _build_info.json for ucc_safe._native, UCC's
headers and, if UCC was downloaded, the bundle.
"""

import argparse
import json
import runpy
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from bundle_ucc import HEADER_FOLDERS, PLUGINS_CUDA, bundle, packages_for
from find_torch import find_torch
from find_ucc import Installation, find_ucc, installation_at, release, say, wants_ucc
from provision_ucc import provision

OLDEST_TORCH = "2.11"


def read_torch(root: Path | None) -> dict[str, Any]:
    """Returns the variables of torch.version, for a torch that is new enough."""
    if root is None:
        sys.exit(f"ucc_safe: {sys.executable} has no torch. Install it first: pip install torch")
    torch = runpy.run_path(str(root / "version.py"))
    if release(torch["__version__"]) < release(OLDEST_TORCH):
        sys.exit(
            f"ucc_safe: {root} is torch {torch['__version__']}, and we need {OLDEST_TORCH} or "
            f"newer. Upgrade it first: pip install 'torch>={OLDEST_TORCH}'"
        )
    say(f"using torch {torch['__version__']} in {root}")
    return torch


def make_bundle(options: argparse.Namespace, torch_cuda: int) -> Installation:
    """Downloads and bundles UCC, unless an earlier run did so for the same request."""
    channel, versions = options.channel or "conda-forge", packages_for(torch_cuda)
    request = json.dumps([channel, versions])
    target, stamp = options.output / "bundle", options.output / "bundle.json"
    if not stamp.is_file() or stamp.read_text() != request:
        say(f"found no UCC; downloading it from {channel}")
        stamp.unlink(missing_ok=True)
        shutil.rmtree(target, ignore_errors=True)
        with tempfile.TemporaryDirectory(dir=options.output) as scratch:
            packages = provision(Path(scratch, "conda"), channel, versions)
            bundle(packages, target, options.compiler, options.strip)
        stamp.write_text(request)
    return installation_at(target, "bundled") or sys.exit(
        f"ucc_safe: the packages from {channel} lack the libraries or headers of UCC or UCX"
    )


def link_headers(installation: Installation, include: Path) -> None:
    """Links only UCC's and UCX's headers: a shared prefix may hold others, such as pybind11."""
    include.mkdir(exist_ok=True)
    for name in HEADER_FOLDERS:
        package = installation.ucc if name == "ucc" else installation.ucx
        (include / name).unlink(missing_ok=True)
        (include / name).symlink_to(package.home / "include" / name)


def build_info(
    torch: dict[str, Any], torch_cuda: int, installation: Installation | None
) -> dict[str, object]:
    """Returns the fields of ucc_safe._native.BuildInfo."""
    source = installation.source if installation else "none"
    omitted = None
    if source == "bundled" and torch_cuda < PLUGINS_CUDA:
        omitted = "torch was built " + (f"for CUDA {torch_cuda}" if torch_cuda else "without CUDA")
        say(f"left out the CUDA plugins: {omitted}")
    info: dict[str, object] = {
        "torch_version": torch["__version__"],
        "torch_git_version": torch["git_version"],
        "ucc_source": source,
        "cuda_plugins_omitted": omitted,
    }
    for name in ("ucc", "ucx"):
        version = home = lib = ""
        if package := getattr(installation, name, None):
            version, home, lib = package.version, str(package.home), str(package.lib)
        if source == "bundled":
            home, lib = "_ucc", "_ucc/lib"
        info |= {f"{name}_version": version, f"{name}_home": home, f"{name}_lib_dir": lib}
    return info


def configure(options: argparse.Namespace) -> None:
    """Fills the output folder."""
    output: Path = options.output
    output.mkdir(parents=True, exist_ok=True)
    variables: dict[str, Any] = {}
    torch = {}
    if not options.core_only:
        variables["TORCH"] = Path(options.torch) if options.torch else find_torch()
        torch = read_torch(variables["TORCH"])
    torch_cuda = release(torch.get("cuda") or "0")[0]

    installation = None
    if wants_ucc(options.with_ucc):
        installed = find_ucc(options.ucc_home, options.ucx_home)
        installation = installed or make_bundle(options, torch_cuda)
        for package in (installation.ucc, installation.ucx):
            say(f"using {package} ({installation.source})")
            variables[f"{package.name}_LIB_DIR"] = package.lib
        link_headers(installation, output / "include")
        variables.update(
            UCC_INCLUDE=output / "include", BUNDLE="" if installed else output / "bundle"
        )
    else:
        say("building without UCC")

    if torch:
        info = build_info(torch, torch_cuda, installation)
        (output / "_build_info.json").write_text(json.dumps(info, indent=2) + "\n")
    lines = (f"set(UCC_SAFE_{name} [==[{value}]==])\n" for name, value in variables.items())
    (output / "found.cmake").write_text("".join(lines))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--core-only", action="store_true")
    for name in ("torch", "with-ucc", "ucc-home", "ucx-home", "channel", "compiler", "strip"):
        parser.add_argument(f"--{name}", default="")
    configure(parser.parse_args())
