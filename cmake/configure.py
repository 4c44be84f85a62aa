"""Run by CMake: finds torch, finds or provisions UCC, and writes down what it chose.

The output folder gets found.cmake for the build, _build_info.json for ucc_safe._native, UCC's
headers and, if UCC was provisioned, the bundle.
"""

import argparse
import dataclasses
import json
import os
import shutil
import sys
from pathlib import Path

from build_error import BuildError
from bundle_ucc import HEADER_FOLDERS, CudaPlugins, bundle
from find_torch import Torch, find_torch
from find_ucc import Installation, dotted, find_ucc, installation_at, wants_ucc
from provision_ucc import PACKAGES, provision


def say(message: str) -> None:
    """Prints a line in the manner of CMake's own."""
    print(f"-- ucc_safe: {message}", flush=True)


def require_torch() -> Torch:
    """Returns the torch to build against."""
    torch = find_torch()
    if torch is None:
        raise BuildError(f"{sys.executable} has no torch. Install it first: pip install torch")
    say(f"using torch {torch.version} in {torch.root}")
    return torch


def make_bundle(
    output: Path, channel: str, cuda_major: int | None, strip: str
) -> tuple[Installation, CudaPlugins]:
    """Provisions and bundles UCC, unless an earlier run did so for the same request."""
    request = {"channel": channel, "cuda_major": cuda_major, "packages": list(PACKAGES)}
    stamp = output / "bundle.json"
    earlier = json.loads(stamp.read_text()) if stamp.is_file() else {}
    if earlier.get("request") == request:
        cuda = CudaPlugins(**earlier["cuda"])
    else:
        say(f"found no UCC; downloading it from {channel}")
        stamp.unlink(missing_ok=True)
        packages = provision(output / "conda", channel, cuda_major)
        cuda = bundle(packages, output / "bundle", cuda_major, strip)
        shutil.rmtree(output / "conda")
        stamp.write_text(json.dumps({"request": request, "cuda": dataclasses.asdict(cuda)}))
    installation = installation_at(output / "bundle", "bundled")
    if installation is None:
        raise BuildError(f"the packages from {channel} lack the libraries or headers of UCC or UCX")
    return installation, cuda


def link_headers(installation: Installation, include: Path) -> None:
    """Links our headers alone, since a shared prefix may hold, say, a second pybind11."""
    include.mkdir(exist_ok=True)
    for name in HEADER_FOLDERS:
        package = installation.ucc if name == "ucc" else installation.ucx
        (include / name).unlink(missing_ok=True)
        (include / name).symlink_to(package.include / name)


def choose_ucc(
    options: argparse.Namespace, torch: Torch | None
) -> tuple[Installation | None, CudaPlugins]:
    """Finds or provisions UCC, unless the build is to do without."""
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
        variables.update(BUILD_INFO=record, TORCH=torch.root, CXX11_ABI=int(torch.uses_cxx11_abi()))
    lines = (f"set(UCC_SAFE_{name} [==[{value}]==])\n" for name, value in variables.items())
    (output / "found.cmake").write_text("".join(lines))


def main() -> None:
    """Reads the arguments that Dependencies.cmake passes."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--core-only", action="store_true")
    for name in ("--with-ucc", "--ucc-home", "--ucx-home", "--channel", "--strip"):
        parser.add_argument(name, default="")
    try:
        configure(parser.parse_args())
    except BuildError as error:
        sys.exit(f"ucc_safe: {error}")


if __name__ == "__main__":
    main()
