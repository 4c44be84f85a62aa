"""Run by CMake: finds torch, finds or downloads UCC, and records what it chose.

The output folder gets found.cmake for the build, _build_info.json for ucc_safe._native, UCC's
headers and, if UCC was downloaded, the bundle.
"""

import argparse
import dataclasses
import json
import os
import shutil
import sys
from pathlib import Path

from bundle_ucc import HEADER_FOLDERS, CudaPlugins, bundle
from find_torch import Torch, find_torch
from find_ucc import Installation, dotted, find_ucc, installation_at, wants_ucc
from provision_ucc import PACKAGES, provision


def say(message: str) -> None:
    """Prints a status line in CMake's format."""
    print(f"-- ucc_safe: {message}", flush=True)


def require_torch() -> Torch:
    """Returns the torch to build against."""
    torch = find_torch()
    if torch is None:
        sys.exit(f"ucc_safe: {sys.executable} has no torch. Install it first: pip install torch")
    say(f"using torch {torch.version} in {torch.root}")
    return torch


def make_bundle(
    output: Path, channel: str, cuda_major: int | None, strip: str
) -> tuple[Installation, CudaPlugins]:
    """Downloads and bundles UCC, unless an earlier run did so for the same request."""
    request = {"channel": channel, "cuda_major": cuda_major, "packages": list(PACKAGES)}
    cache = output / "bundle.json"
    earlier = json.loads(cache.read_text()) if cache.is_file() else {}
    if earlier.get("request") == request:
        cuda = CudaPlugins(**earlier["cuda"])
    else:
        say(f"found no UCC; downloading it from {channel}")
        cache.unlink(missing_ok=True)
        packages = provision(output / "conda", channel, cuda_major)
        cuda = bundle(packages, output / "bundle", cuda_major, strip)
        shutil.rmtree(output / "conda")
        cache.write_text(json.dumps({"request": request, "cuda": dataclasses.asdict(cuda)}))
    installation = installation_at(output / "bundle", "bundled")
    if installation is None:
        sys.exit(
            f"ucc_safe: the packages from {channel} lack the libraries or headers of UCC or UCX"
        )
    return installation, cuda


def link_headers(installation: Installation, include: Path) -> None:
    """Links only UCC's and UCX's headers: a shared prefix may hold others, such as pybind11."""
    include.mkdir(exist_ok=True)
    for name in HEADER_FOLDERS:
        package = installation.ucc if name == "ucc" else installation.ucx
        (include / name).unlink(missing_ok=True)
        (include / name).symlink_to(package.include / name)


def choose_ucc(
    options: argparse.Namespace, torch: Torch | None
) -> tuple[Installation | None, CudaPlugins]:
    """Finds or downloads UCC, unless UCC_SAFE_WITH_UCC is OFF."""
    if not wants_ucc(options.with_ucc):
        say("building without UCC")
        return None, CudaPlugins()
    installation = find_ucc(options.ucc_home, options.ucx_home, say)
    cuda = CudaPlugins()
    if installation is None:
        strip = options.strip if os.path.isfile(options.strip) else ""
        cuda_major = torch.cuda_major if torch else None
        channel = options.channel or "conda-forge"
        installation, cuda = make_bundle(options.output, channel, cuda_major, strip)
    for name, package in (("UCC", installation.ucc), ("UCX", installation.ucx)):
        say(f"using {name} {dotted(package.version)} in {package.lib} ({installation.source})")
    return installation, cuda


def build_info(
    torch: Torch, installation: Installation | None, cuda: CudaPlugins
) -> dict[str, object]:
    """Returns the fields of ucc_safe._native.BuildInfo."""
    source = installation.source if installation else "none"
    info: dict[str, object] = {
        "torch_version": torch.version,
        "torch_git_version": torch.git_version,
        "ucc_source": source,
        "cuda_plugins_major": cuda.major,
        "cuda_plugins_omitted": cuda.omitted,
    }
    for name in ("ucc", "ucx"):
        version = home = lib = ""
        if installation:
            package = getattr(installation, name)
            version = dotted(package.version)
            home = "_ucc" if source == "bundled" else str(package.include.parent)
            lib = "_ucc/lib" if source == "bundled" else str(package.lib)
        info |= {f"{name}_version": version, f"{name}_home": home, f"{name}_lib_dir": lib}
    return info


def configure(options: argparse.Namespace) -> None:
    """Fills the output folder."""
    output: Path = options.output
    output.mkdir(parents=True, exist_ok=True)
    torch = None if options.core_only else require_torch()
    installation, cuda = choose_ucc(options, torch)

    variables: dict[str, object] = {}
    if installation is not None:
        link_headers(installation, output / "include")
        variables.update(
            UCC_INCLUDE=output / "include",
            UCC_LIB_DIR=installation.ucc.lib,
            UCX_LIB_DIR=installation.ucx.lib,
            BUNDLE=output / "bundle" if installation.source == "bundled" else "",
        )
    if torch is not None:
        if cuda.omitted:
            say(f"left out the CUDA plugins: {cuda.omitted}")
        record = output / "_build_info.json"
        record.write_text(json.dumps(build_info(torch, installation, cuda), indent=2) + "\n")
        variables.update(BUILD_INFO=record, TORCH=torch.root)
    lines = (f"set(UCC_SAFE_{name} [==[{value}]==])\n" for name, value in variables.items())
    (output / "found.cmake").write_text("".join(lines))


def main() -> None:
    """Reads the arguments that Dependencies.cmake passes."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--core-only", action="store_true")
    for name in ("--with-ucc", "--ucc-home", "--ucx-home", "--channel", "--strip"):
        parser.add_argument(name, default="")
    configure(parser.parse_args())


if __name__ == "__main__":
    main()
