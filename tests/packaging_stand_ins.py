"""Tiny stand-ins for torch, UCC and our C++, so that the real build scripts run in seconds."""

import functools
import hashlib
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
UCX_LIBRARIES = ["libucm.so.0", "libucs.so.0", "libuct.so.0", "libucp.so.0"]

_SYSTEM_PREFIXES = ("/opt/hpcx/ucc", "/opt/ucc", "/usr/local/ucc", "/usr/local", "/usr")

# The build rightly prefers such a UCC to any download.
needs_no_system_ucc = pytest.mark.skipif(
    any(Path(prefix, "include/ucc").exists() for prefix in (sys.base_prefix, *_SYSTEM_PREFIXES)),
    reason="this machine has a UCC of its own",
)


def run(*command, check=True, **options):
    """Runs a command, and returns its result with both streams in `stdout`."""
    result = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )
    assert result.returncode == 0 or not check, result.stdout
    return result


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def clean_environment(folder, conda_client=None):
    """An environment with a compiler and git, but no UCC, torch, or conda client unless given."""
    tools = folder / "tools"
    tools.mkdir(parents=True)
    compiler = ("c++", "as", "ld", "ar", "ranlib", "strip", "uname")
    for name in (*compiler, "git", "basename", "sed", conda_client):
        if name:
            (tools / name).symlink_to(shutil.which(name))
    return {"PATH": str(tools), "HOME": str(folder), "PYTHONDONTWRITEBYTECODE": "1"}


@functools.cache
def _compiled(soname, text):
    source = f'extern "C" {{ char text[] = "{text}"; }}'
    flags = ["-shared", "-fPIC", "-g", "-nostdlib", f"-Wl,-soname,{soname}"]
    with tempfile.TemporaryDirectory() as folder:
        run("c++", *flags, "-x", "c++", "-", "-o", "library", input=source, cwd=folder)
        return Path(folder, "library").read_bytes()


def shared_library(path, text="stand-in"):
    """Writes a library, with debug information, that holds `text`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(_compiled(path.name, text))


def make_torch(site, version, cuda=None, commit="a" * 40):
    """Installs into `site` as much of a torch as the build and _native.py look at."""
    torch = site / "torch"
    write(torch / "__init__.py")
    write(torch / "version.py", f"__version__={version!r}\ncuda={cuda!r}\ngit_version={commit!r}\n")
    write(torch / "include/torch/csrc/distributed/c10d/Backend.hpp", f'#define TORCH "{version}"\n')
    write(torch / "include/torch/csrc/api/include/all.h")
    for name in ("c10", "torch_cpu", "torch_python"):
        shared_library(torch / "lib" / f"lib{name}.so")


def make_wheel(wheelhouse, name, version, site):
    """Packs the folder `site`."""
    metadata = site / f"{name}-{version}.dist-info"
    write(metadata / "METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    write(metadata / "WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
    write(metadata / "RECORD")
    files = [path.relative_to(site) for path in site.rglob("*") if path.is_file()]
    write(metadata / "RECORD", "".join(f"{file},,\n" for file in files))
    with zipfile.ZipFile(wheelhouse / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for file in files:
            wheel.write(site / file, file)


def make_wheelhouse(folder, torch_versions):
    """Makes wheels of stand-in torches, and wheels that only point to our own build tools.

    Those install at once, and a build still has only the tools that it asks for.
    """
    for version in torch_versions:
        make_torch(folder / version, version)
        make_wheel(folder, "torch", version, folder / version)
    for name in ("setuptools", "py_rattler"):
        ours, links = importlib.metadata.distribution(name), folder / f"{name} links"
        links.mkdir()
        for top in {file.parts[0] for file in ours.files} - {".."}:
            (links / top).symlink_to(ours.locate_file(top))
        write(folder / name / f"{name}.pth", str(links))
        entry_points = folder / name / f"{name}-{ours.version}.dist-info/entry_points.txt"
        write(entry_points, ours.read_text("entry_points.txt") or "")
        make_wheel(folder, name, ours.version, folder / name)
    for name in ("cmake", "ninja"):
        ours = importlib.metadata.distribution(name)
        programs = [file.locate() for file in ours.files if file.name == name]
        script = folder / name / f"{name}-{ours.version}.data/scripts" / name
        write(script, f'#!/bin/sh\nexec "{max(programs, key=os.path.getsize)}" "$@"\n')
        script.chmod(0o755)
        make_wheel(folder, name, ours.version, folder / name)
    return folder


def _versioned_library(path, text="stand-in"):
    """Lays a library out as libtool does: one file and two links."""
    real = path.with_name(path.name + ".0.0")
    shared_library(real, text)
    path.symlink_to(real.name)
    path.with_suffix("").symlink_to(real.name)


def make_ucc(prefix, version="1.8.0", lib="lib"):
    write(prefix / "include/ucc/api/ucc_version.h", f'#define UCC_VERSION_STRING "{version}"\n')
    _versioned_library(prefix / lib / "libucc.so.1")
    return prefix


def make_ucx(prefix, version="1.22.0", lib="lib"):
    write(prefix / "include/uct/api/version.h", f'#define UCT_VERNO_STRING   "{version}"\n')
    write(prefix / "include/ucp/api/ucp.h")
    for name in UCX_LIBRARIES:
        _versioned_library(prefix / lib / name)
    return prefix


def make_channel(folder):
    """Makes a conda channel like conda-forge, with plugins for CUDA 12; returns its URL."""
    ucc, ucx = make_ucc(folder / "ucc"), make_ucx(folder / "ucx")
    _versioned_library(ucc / "lib/ucc/libucc_tl_ucp.so.1")
    _versioned_library(ucc / "lib/ucc/libucc_tl_nccl.so.1", "libcudart.so.12")
    _versioned_library(ucx / "lib/ucx/libuct_ib.so.0", "needs libibverbs.so.1")
    _versioned_library(ucx / "lib/ucx/libuct_cuda.so.0")
    _versioned_library(ucx / "lib/ucx/libucm_cuda.so.0", "libcudart.so.12")
    _versioned_library(ucx / "lib/ucx/libucx_perftest_mad.so.0")
    for name in ("ibverbs", "mlx5", "efa"):
        _versioned_library(folder / f"rdma-core/lib/lib{name}.so.1", f"{name.upper()}_1.1")
    shared_library(folder / "rdma-core/lib/libibverbs/librxe-rdmav65.so")
    for name in ("libnl-3.so.200", "libnl-route-3.so.200"):
        _versioned_library(folder / "libnl/lib" / name)
    machine = {"x86_64": "64"}.get(os.uname().machine, os.uname().machine)
    runtime = f"cuda-cudart_linux-{machine}"
    _versioned_library(folder / runtime / "targets/any/lib/libcudart.so.12")

    channel = folder / "channel"
    (channel / "noarch").mkdir(parents=True)
    records = dict(
        _conda_package(folder / name, version, depends, channel / "noarch")
        for name, version, depends in (
            ("ucc", "1.8.0", ["ucx", "rdma-core"]),
            ("ucx", "1.22.0", ["rdma-core"]),
            ("rdma-core", "65.0", ["libnl", "libudev1"]),
            ("libnl", "3.11.0", []),
            ("libudev1", "262", []),
            ("cuda-version", "12.9", []),
            (runtime, "12.9", []),
        )
    )
    for subdir, packages in (("noarch", records), (f"linux-{machine}", {})):
        repodata = {"info": {"subdir": subdir}, "packages": packages, "packages.conda": {}}
        write(channel / subdir / "repodata.json", json.dumps(repodata))
    return channel.as_uri()


def _conda_package(tree, version, depends, subdir):
    paths = [
        {
            "_path": str(path.relative_to(tree)),
            "path_type": "softlink" if path.is_symlink() else "hardlink",
            "sha256": hashlib.sha256(path.read_bytes()).hexdigest(),
            "size_in_bytes": path.stat().st_size,
        }
        for path in filter(Path.is_file, tree.rglob("*"))
    ]
    record = {"name": tree.name, "version": version, "build": "0", "build_number": 0}
    record.update(depends=depends, subdir=subdir.name, noarch="generic")
    write(tree / "info/index.json", json.dumps(record))
    write(tree / "info/paths.json", json.dumps({"paths_version": 1, "paths": paths}))
    if paths:
        write(tree / "info/licenses/LICENSE", f"licence of {tree.name}")
    archive = subdir / f"{tree.name}-{version}-0.tar.bz2"
    with tarfile.open(archive, "w:bz2") as tar:
        for path in tree.iterdir():
            tar.add(path, path.name)
    data = archive.read_bytes()
    return archive.name, record | {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}


_MODULE = """
#include <Python.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
const char* ucc_version();
PyMODINIT_FUNC PyInit__C() {
  static PyModuleDef definition{};
  definition.m_base = PyModuleDef_HEAD_INIT;
  definition.m_name = "_C";
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddStringConstant(module, "torch_headers", TORCH);
  PyModule_AddStringConstant(module, "ucc_headers", ucc_version());
  return module;
}
"""
_CORE = """
#include <ucc/api/ucc_version.h>
const char* ucc_version() { return UCC_VERSION_STRING; }
"""
_ABSENT = 'const char* ucc_version() { return "absent"; }'


def make_project(folder):
    """Copies the real packaging around an extension that reports the headers it was built with."""
    shutil.copytree(ROOT / "cmake", folder / "cmake")
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "CMakeLists.txt", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    write(folder / "README.md")
    write(folder / "csrc/python/module.cpp", _MODULE)
    write(folder / "csrc/engines/ucc/version.cpp", _CORE)
    write(folder / "csrc/engines/ucc/absent.cpp", _ABSENT)
    make_package(folder / "python")
    return folder


def make_package(site):
    """Puts the real _native.py into an otherwise empty package."""
    write(site / "ucc_safe/__init__.py")
    for name in ("_native.py", "py.typed"):
        shutil.copy(ROOT / "python/ucc_safe" / name, site / "ucc_safe")
    return site / "ucc_safe"
