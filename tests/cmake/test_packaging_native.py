"""ucc_safe._native: loading the extension, and what it says when that cannot be done."""

import json
import sys
import sysconfig

import pytest

from packaging_stand_ins import UCX_LIBRARIES, make_package, make_torch, run, write
from ucc_safe import _native

pytestmark = pytest.mark.tooling

LOAD = """
from ucc_safe import _native
try:
    _native.load()
except ImportError as error:
    print(error)
"""
REBUILD = f"{sys.executable} -m pip install --force-reinstall --no-deps --no-cache-dir"


@pytest.fixture
def package(tmp_path):
    """A package built for torch 2.13.0, whose extension must never be reached."""
    package = make_package(tmp_path)
    write(package / "_C.py", "raise SystemExit('the extension was loaded')")
    record(package)
    return package


def record(package, **changes):
    info = {"torch_version": "2.13.0", "torch_git_version": "a" * 40, "ucc_source": "bundled"}
    info.update(ucc_home="_ucc", ucx_home="_ucc", ucc_lib_dir="_ucc/lib", ucx_lib_dir="_ucc/lib")
    write(package / "_build_info.json", json.dumps(info | changes))


def python(package, code):
    return run(sys.executable, "-S", "-c", code, cwd=package.parent, env={}).stdout


def test_the_real_extension_loads():
    assert _native.load() is sys.modules["ucc_safe._C"]
    assert set(_native.build_info()) == set(_native.BuildInfo.__annotations__)


def test_import_loads_nothing_heavy(package):
    modules = python(package, "import sys, ucc_safe._native; print(*sys.modules)").split()
    assert not {"torch", "json", "importlib.metadata", "ucc_safe._C"} & set(modules)


@pytest.mark.parametrize(
    ("version", "commit", "expected"),
    [
        ("2.14.1", "b" * 40, "torch 2.13.0, but this is torch 2.14.1."),
        ("2.13.0+cu130", "a" * 40, "torch 2.13.0, but this is torch 2.13.0+cu130."),
        ("2.13.0", "b" * 40, "(commit aaaaaaaaaa), but this is torch 2.13.0 (commit bbbbbbbbbb)"),
    ],
)
def test_another_torch_is_refused_before_loading(package, version, commit, expected):
    make_torch(package.parent, version, commit=commit)
    message = python(package, LOAD)
    assert expected in message
    assert f"in a checkout of its source, with:\n  {REBUILD} ." in message


@pytest.mark.parametrize(
    "damaged", ["_build_info.json", "_C" + sysconfig.get_config_var("EXT_SUFFIX")]
)
def test_damage_gets_the_same_advice(package, damaged):
    make_torch(package.parent, "2.13.0")
    write(package / damaged, "garbage")
    assert REBUILD in python(package, LOAD)


@pytest.mark.parametrize(
    ("url", "source"),
    [
        ("https://example.org/ucc_safe-1.tar.gz", "https://example.org/ucc_safe-1.tar.gz"),
        ("https://example.org/ucc_safe-1-cp311-cp311-linux_x86_64.whl", "."),
        ("file:///deleted/checkout", "."),
    ],
)
def test_advice_names_the_source_and_keeps_the_ucc(package, url, source):
    make_torch(package.parent, "2.14.1")
    record(package, ucc_source="UCC_HOME", ucc_home="/my ucc", ucx_home="/ucx")
    metadata = package.parent / "ucc_safe-1.dist-info"
    write(metadata / "METADATA", "Name: ucc_safe\nVersion: 1\n")
    write(metadata / "direct_url.json", json.dumps({"url": url}))
    assert python(package, LOAD).endswith(f"UCC_HOME='/my ucc' UCX_HOME=/ucx {REBUILD} {source}\n")


def test_a_build_without_ucc_says_so_and_is_rebuilt_so(package):
    make_torch(package.parent, "2.14.1")
    record(package, ucc_source="none")
    assert f"UCC_SAFE_WITH_UCC=OFF {REBUILD}" in python(package, LOAD)
    code = "from ucc_safe import _native; print(_native.why_no_cuda_plugins())"
    assert "UCC_SAFE_WITH_UCC=OFF" in python(package, code)


def test_libraries_are_listed_in_loading_order(package):
    code = "from ucc_safe import _native; print(*_native.ucc_libraries())"
    bundled = [f"{package}/_ucc/lib/{name}" for name in (*UCX_LIBRARIES[1:], "libucc.so.1")]
    assert python(package, code).split() == bundled

    record(package, ucc_lib_dir="/hpcx/ucc/lib", ucx_lib_dir="/hpcx/ucx/lib")
    external = [
        *(f"/hpcx/ucx/lib/{name}" for name in UCX_LIBRARIES[1:]),
        "/hpcx/ucc/lib/libucc.so.1",
    ]
    assert python(package, code).split() == external
