"""How the build finds, provisions and bundles UCC."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from packaging_stand_ins import (
    ROOT,
    UCX_LIBRARIES,
    clean_environment,
    make_channel,
    make_torch,
    make_ucc,
    make_ucx,
    needs_no_system_ucc,
    run,
)
from ucc_safe import _native

pytestmark = pytest.mark.tooling

CPU_LIBRARIES = {*UCX_LIBRARIES, "libucc.so.1", "ucc/libucc_tl_ucp.so", "ucx/libuct_ib.so.0"}
CPU_LIBRARIES |= {f"ucc{name}.so.1" for name in ("ibverbs", "mlx5", "efa")}
CPU_LIBRARIES |= {f"rdma-core/ucc{name}.so.200" for name in ("nl-3", "nl-route-3")}
CPU_LIBRARIES |= {"rdma-core/uccibverbs.so.1", "rdma-core/librxe-rdmav65.so"}
CUDA_PLUGINS = {"ucc/libucc_tl_nccl.so", "ucx/libuct_cuda.so.0", "ucx/libucm_cuda.so.0"}


@pytest.fixture(scope="module")
def channel(tmp_path_factory):
    return make_channel(tmp_path_factory.mktemp("channel"))


class Configure:
    """Runs cmake/configure.py as CMake does."""

    def __init__(self, folder, cuda=None, conda_client=None):
        make_torch(folder / "site", "2.13.0", cuda)
        self.environment = clean_environment(folder / "home", conda_client)
        self.environment["PYTHONPATH"] = str(folder / "site")
        self.output = folder / "output"
        self.bundle = self.output / "bundle"

    def __call__(self, *arguments, check=True, **variables):
        script = [sys.executable, ROOT / "cmake/configure.py", "--output", self.output]
        script += ["--compiler", "c++", "--strip", shutil.which("strip")]
        return run(*script, *arguments, env=self.environment | variables, check=check)

    @property
    def info(self):
        return json.loads((self.output / "_build_info.json").read_text())

    @property
    def libraries(self):
        lib = self.bundle / "lib"
        return {str(path.relative_to(lib)) for path in lib.rglob("*.so*")}


@pytest.fixture
def configure(tmp_path):
    return Configure(tmp_path)


def test_ucc_home_beats_the_conda_environment(configure, tmp_path):
    home = make_ucx(make_ucc(tmp_path / "home dir", lib="lib64"), lib="lib64")
    conda = make_ucx(make_ucc(tmp_path / "conda"))
    (conda / "conda-meta").mkdir()

    configure(CONDA_PREFIX=conda)
    assert (configure.info["ucc_source"], configure.info["ucc_home"]) == ("conda", str(conda))

    configure("--ucc-home", home, CONDA_PREFIX=conda)
    assert configure.info["ucc_source"] == "UCC_HOME"
    assert configure.info["ucc_lib_dir"] == configure.info["ucx_lib_dir"] == str(home / "lib64")
    assert (configure.output / "include/ucp").resolve() == home / "include/ucp"
    assert not configure.bundle.exists()


@pytest.mark.parametrize("named_by", ["root", "ucc", "hpcx_load"])
def test_hpcx_has_separate_prefixes(configure, tmp_path, named_by):
    ucc, ucx = make_ucc(tmp_path / "hpcx/ucc"), make_ucx(tmp_path / "hpcx/ucx")
    if named_by == "hpcx_load":
        configure(HPCX_UCC_DIR=ucc)
    else:
        configure("--ucc-home", ucc if named_by == "ucc" else ucc.parent)
    assert configure.info["ucc_lib_dir"] == str(ucc / "lib")
    assert configure.info["ucx_lib_dir"] == str(ucx / "lib")


def test_ucx_elsewhere_is_named_by_ucx_home(configure, tmp_path):
    ucc, ucx = make_ucc(tmp_path / "a/ucc"), make_ucx(tmp_path / "b")
    refused = configure("--ucc-home", ucc, check=False)
    assert refused.returncode != 0 and "Set UCX_HOME" in refused.stdout
    configure("--ucc-home", ucc, "--ucx-home", ucx)
    assert configure.info["ucx_lib_dir"] == str(ucx / "lib")


def test_wrong_ucc_home_is_an_error_not_a_download(configure, tmp_path, channel):
    result = configure("--ucc-home", tmp_path / "typo", "--channel", channel, check=False)
    assert result.returncode != 0
    assert f"UCC_HOME is {tmp_path / 'typo'}" in result.stdout
    assert "Traceback" not in result.stdout


@needs_no_system_ucc
@pytest.mark.parametrize(
    ("ucc", "ucx", "complaint"),
    [("1.8.0", "1.21.1", "UCX 1.21.1"), ("1.3.0", "1.22.0", "UCC 1.3.0")],
)
def test_old_installation_is_skipped_or_refused(configure, tmp_path, channel, ucc, ucx, complaint):
    old = make_ucx(make_ucc(tmp_path / "old", ucc), ucx)

    searched = configure("--channel", channel, HPCX_UCC_DIR=old)
    assert f"skipping the UCC in {old}: {complaint}" in searched.stdout
    assert configure.info["ucc_source"] == "bundled"

    named = configure("--ucc-home", old, check=False)
    assert named.returncode != 0
    assert f"ucc_safe: {complaint} in {old / 'lib'} is older than" in named.stdout
    assert "Traceback" not in named.stdout


def test_oldest_good_ucx_is_taken(configure, tmp_path):
    configure(HPCX_UCC_DIR=make_ucx(make_ucc(tmp_path / "ucc"), "1.22.0"))
    assert (configure.info["ucc_source"], configure.info["ucx_version"]) == ("system", "1.22.0")


@needs_no_system_ucc
@pytest.mark.parametrize("client", [None, "micromamba"], ids=["py-rattler", "micromamba"])
def test_bundle_from_a_channel(tmp_path, channel, client):
    if client and not shutil.which(client):
        pytest.skip(f"{client} is not installed")
    configure = Configure(tmp_path, conda_client=client)
    if client:
        (tmp_path / "site/rattler.py").write_text("raise SystemExit('the client comes first')")
    configure("--channel", channel)

    assert configure.libraries == CPU_LIBRARIES
    assert configure.info["cuda_plugins_omitted"] == "torch was built without CUDA"
    for name in CPU_LIBRARIES:
        library = configure.bundle / "lib" / name
        assert not library.is_symlink()
        assert b".debug_info" not in library.read_bytes()
    assert b"needs uccibverbs.so.1" in (configure.bundle / "lib/ucx/libuct_ib.so.0").read_bytes()
    for name in ("ucc", "ucx", "rdma-core", "libnl"):
        licence = configure.bundle / "licenses" / name / "LICENSE"
        assert licence.read_text() == f"licence of {name}"
    assert "downloading" not in configure("--channel", channel).stdout


@needs_no_system_ucc
@pytest.mark.parametrize(("cuda", "runtime"), [("12.8", set()), ("13.0", {"libcudart.so.12"})])
def test_cuda_plugins_bring_their_runtime_if_torch_has_another(tmp_path, channel, cuda, runtime):
    configure = Configure(tmp_path, cuda)
    configure("--channel", channel)
    assert configure.libraries == CPU_LIBRARIES | CUDA_PLUGINS | runtime
    assert configure.info["cuda_plugins_omitted"] is None
    assert len(list(configure.bundle.glob("licenses/cuda-cudart*/LICENSE"))) == len(runtime)


@needs_no_system_ucc
def test_cuda_plugins_are_left_out_for_an_older_cuda(tmp_path, channel):
    configure = Configure(tmp_path, "11.8")
    configure("--channel", channel)
    assert configure.libraries == CPU_LIBRARIES
    assert configure.info["cuda_plugins_omitted"] == "torch was built for CUDA 11"


@needs_no_system_ucc
def test_failed_download_lists_the_alternatives(configure, tmp_path):
    result = configure("--channel", (tmp_path / "nothing").as_uri(), check=False)
    assert result.returncode != 0
    assert "could not get UCC" in result.stdout and "UCC_HOME" in result.stdout
    assert "UCC_SAFE_WITH_UCC=OFF" in result.stdout
    assert "Traceback" not in result.stdout


def test_with_ucc_takes_only_on_or_off(configure):
    result = configure("--with-ucc", "maybe", check=False)
    assert result.returncode != 0 and "it takes ON or OFF" in result.stdout


START_UCC = """
import ctypes, sys
ucs, uct, ucp, ucc = [ctypes.CDLL(path) for path in sys.argv[1:]]
config, library, components = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
assert ucc.ucc_lib_config_read(None, None, ctypes.byref(config)) == 0
assert ucc.ucc_init_version(1, 8, bytes(256), config, ctypes.byref(library)) == 0
assert uct.uct_query_components(ctypes.byref(components), ctypes.byref(ctypes.c_uint())) == 0
print(open("/proc/self/maps").read())
"""


def test_real_bundle_works_wherever_it_is_moved(tmp_path):
    info = _native.build_info()
    if info["ucc_source"] != "bundled":
        pytest.skip("this build uses an external UCC")
    moved = shutil.copytree(info["ucc_home"], tmp_path / "moved")
    libraries = [moved / "lib" / Path(path).name for path in _native.ucc_libraries()]

    maps = run(sys.executable, "-c", START_UCC, *libraries, env={}, cwd=tmp_path).stdout

    loaded = {Path(line.split()[-1]) for line in maps.splitlines() if "/libuc" in line}
    assert all(path.is_relative_to(moved) for path in loaded)
    assert {"libucc_tl_ucp.so", "libuct_cma.so.0"} <= {path.name for path in loaded}
    # libucs has a second plugin path compiled in. No user may be able to create that path.
    assert b"_placehold_" in (moved / "lib/libucs.so.0").read_bytes()
