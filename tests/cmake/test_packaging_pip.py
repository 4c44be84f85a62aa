"""Real pip and uv, with build isolation, in new environments.

Except in the slow test, the packaging is wrapped around a stand-in extension and a stand-in torch.
"""

import json
import os
import shutil
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pip
import pytest
import torch
import uv

from packaging_stand_ins import (
    ROOT,
    clean_environment,
    make_channel,
    make_project,
    make_ucc,
    make_ucx,
    make_wheelhouse,
    needs_no_system_ucc,
    run,
    write,
)

pytestmark = pytest.mark.tooling

TOO_OLD, USUAL, NEWEST = "2.10.0", "2.11.0", "2.99.0"

REPORT = """
import ctypes, importlib.metadata, json
from ucc_safe import _native
extension = _native.load()
for path in _native.ucc_libraries():
    ctypes.CDLL(path)
print(json.dumps({
    **_native.build_info(),
    "torch_headers": extension.torch_headers,
    "ucc_headers": extension.ucc_headers,
    "installed_torch": importlib.metadata.version("torch"),
}))
"""


@pytest.fixture(scope="module")
def wheelhouse(tmp_path_factory):
    """All that may be installed."""
    return make_wheelhouse(tmp_path_factory.mktemp("wheelhouse"), (TOO_OLD, USUAL, NEWEST))


class Environment:
    """A new virtual environment that is never activated."""

    def __init__(self, folder, variables):
        venv.create(folder, symlinks=True)
        self.folder = folder
        self.python = folder / "bin/python"
        self.site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
        self.variables = variables
        (self.site / "pip").symlink_to(pip.__path__[0])  # Quicker than installing it.

    def run(self, *command, check=True, **variables):
        return run(*command, env=self.variables | variables, cwd=self.folder, check=check)

    def pip(self, *arguments, **options):
        return self.run(self.python, "-m", "pip", *arguments, **options)

    def uv(self, *arguments, **options):
        return self.run("uv", "pip", *arguments, "--python", self.python, **options)

    def install_torch(self, version):
        self.uv("install", f"torch=={version}")

    def report(self):
        return json.loads(self.run(self.python, "-c", REPORT).stdout)


@pytest.fixture
def environment(tmp_path, wheelhouse):
    variables = clean_environment(tmp_path / "home")
    # PIP_NO_COMPILE=0 turns compiling off: pip stores the value in its `compile` option.
    variables.update(PIP_CONFIG_FILE=os.devnull, PIP_NO_INDEX="1", PIP_NO_COMPILE="0")
    variables.update(PIP_FIND_LINKS=wheelhouse, PIP_DISABLE_PIP_VERSION_CHECK="1")
    variables.update(UV_NO_CONFIG="1", UV_OFFLINE="1", UV_FIND_LINKS=wheelhouse)
    Path(variables["PATH"], "uv").symlink_to(uv.find_uv_bin())
    return Environment(tmp_path / "venv", variables)


@pytest.fixture
def project(tmp_path):
    return make_project(tmp_path / "the project")


@pytest.fixture
def ucc_home(tmp_path):
    return make_ucx(make_ucc(tmp_path / "ucc", "1.9.0"))


def build_sdist(project, folder):
    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "--outdir", folder, project)
    (sdist,) = folder.glob("*.tar.gz")
    return sdist


@needs_no_system_ucc
def test_wheel_made_with_rattler_stands_alone_and_replaces_no_torch(environment, project, tmp_path):
    environment.install_torch(USUAL)
    write(project / "python/ucc_safe/_ucc/lib/left_by_an_earlier_build.py")
    channel = make_channel(tmp_path / "conda")
    environment.pip("wheel", "--no-deps", project, UCC_SAFE_CHANNEL=channel)
    for folder in (project, tmp_path / "conda", tmp_path / "home/.cache"):
        shutil.rmtree(folder)

    (wheel,) = environment.folder.glob("ucc_safe-*-linux_*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {"ucc_safe/py.typed", "ucc_safe/_ucc/licenses/ucx/LICENSE"} <= set(names)
    assert not [name for name in names if "earlier_build" in name]
    environment.pip("install", wheel)

    report = environment.report()
    assert report["torch_headers"] == report["installed_torch"] == USUAL
    assert report["ucc_lib_dir"] == str(environment.site / "ucc_safe/_ucc/lib")
    (entry_points,) = environment.site.glob("ucc_safe-*/entry_points.txt")
    for group in ("torch.backends", "torch.distributed.backends"):
        assert f"[{group}]\nucc_safe = ucc_safe._registration:register" in entry_points.read_text()
    assert (environment.folder / "bin/ucc-safe").is_file()

    for version in (TOO_OLD, NEWEST):
        environment.install_torch(version)
        for installer in (environment.pip, environment.uv):
            environment.uv("uninstall", "ucc_safe")
            installer("install", wheel)
            assert (environment.site / f"torch-{version}.dist-info").is_dir()


def test_build_without_ucc(environment, project):
    environment.install_torch(USUAL)
    log = environment.pip("install", "-v", project, UCC_SAFE_WITH_UCC="OFF").stdout
    assert "rattler" not in log

    report = environment.report()
    assert (report["ucc_source"], report["ucc_headers"]) == ("none", "absent")
    assert not (environment.site / "ucc_safe/_ucc").exists()


def test_sdist_without_any_torch_gets_the_one_it_was_built_for(
    environment, project, ucc_home, tmp_path
):
    log = environment.pip("install", "-v", build_sdist(project, tmp_path), UCC_HOME=ucc_home).stdout

    report = environment.report()
    assert report["torch_headers"] == report["installed_torch"] == NEWEST
    assert report["ucc_headers"] == "1.9.0"
    assert not (environment.site / "ucc_safe/_ucc").exists()
    assert "rattler" not in log


@pytest.mark.parametrize("installer", [Environment.pip, Environment.uv], ids=["pip", "uv"])
def test_git_install_is_repaired_by_the_command_in_the_error(
    environment, project, ucc_home, installer
):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Start"]):
        environment.run("git", "-C", project, *command)
    commit = environment.run("git", "-C", project, "rev-parse", "HEAD").stdout.strip()
    if installer is Environment.uv:
        (environment.site / "pip").unlink()
    environment.install_torch(USUAL)
    # With a commit in the URL, the wheel is cached.
    installer(environment, "install", f"git+{project.as_uri()}@{commit}", UCC_HOME=ucc_home)
    report = environment.report()
    assert report["torch_headers"] == report["installed_torch"] == USUAL

    environment.install_torch(NEWEST)
    error = environment.run(environment.python, "-c", REPORT, check=False).stdout
    assert f"ImportError: ucc_safe was built for torch {USUAL}, but this is torch {NEWEST}" in error
    environment.run("/bin/sh", "-c", error.splitlines()[-1])

    report = environment.report()
    assert (report["torch_headers"], report["ucc_home"]) == (NEWEST, str(ucc_home))


@pytest.mark.parametrize("installer", [Environment.pip, Environment.uv], ids=["pip", "uv"])
def test_too_old_a_torch_is_refused_not_replaced(environment, project, ucc_home, installer):
    environment.install_torch(TOO_OLD)
    result = installer(environment, "install", project, UCC_HOME=ucc_home, check=False)
    assert result.returncode != 0
    assert f"is torch {TOO_OLD}, and we need 2.11 or newer" in " ".join(result.stdout.split())
    assert (environment.site / f"torch-{TOO_OLD}.dist-info").is_dir()


def test_setup_py_takes_new_settings_in_a_kept_folder(environment, project, ucc_home, tmp_path):
    environment.uv("install", f"torch=={USUAL}", "setuptools", "cmake", "ninja")
    variables = environment.variables | {"UCC_SAFE_BUILD_DIR": tmp_path / "kept"}
    build = [environment.python, "setup.py", "build_ext", "--inplace"]
    record = project / "python/ucc_safe/_build_info.json"

    run(*build, cwd=project, env=variables | {"UCC_SAFE_WITH_UCC": "OFF"})
    assert json.loads(record.read_text())["ucc_source"] == "none"
    run(*build, cwd=project, env=variables | {"UCC_HOME": ucc_home})
    assert json.loads(record.read_text())["ucc_home"] == str(ucc_home)


ALLREDUCE = """
import torch, torch.distributed as dist
dist.init_process_group("ucc_safe")
tensor = torch.ones(4)
dist.all_reduce(tensor)
assert tensor.tolist() == [2.0] * 4
dist.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_real_sdist_builds_and_runs_on_ucc(tmp_path):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables.pop("UCC_SAFE_BUILD_DIR", None)
    environment = Environment(tmp_path / "venv", variables)
    write(environment.site / "borrowed_torch.pth", str(Path(torch.__file__).parents[1]))
    environment.pip("install", "--no-deps", "--ignore-installed", build_sdist(ROOT, tmp_path))

    write(tmp_path / "job.py", ALLREDUCE)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    job = [environment.python, *torchrun, "--nproc-per-node=2", tmp_path / "job.py"]
    environment.run(*job, UCC_SAFE_ENGINES="ucc")
    assert list(environment.site.glob("ucc_safe/_C.*.so"))
