"""Living in one process with another user of UCX, which comes before or after us.

mpi4py runs on the Open MPI of UCC_SAFE_TEST_OPENMPI, or else of PATH. UCC_SAFE_TEST_OLD_UCX names
a folder with the libraries of a UCX older than 1.22.
"""

import ctypes
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from test_launchers import mpirun, no_outer_launcher, torchrun  # noqa: F401

import ucc_safe
from ranks import check_sum

MPI4PY = """
def connect():
    from mpi4py import MPI

    def use():
        total = np.full(COUNT, RANK + 1.0)
        MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, total)
        assert (total == 3).all()

    return use
"""

UCXX = """
def connect():
    from ucxx._lib import arr, libucxx as ucxx

    worker = ucxx.UCXWorker(ucxx.UCXContext(feature_flags=(ucxx.Feature.TAG,)))
    store = dist.FileStore(str(FOLDER / "addresses"), -1)
    store.set(str(RANK), worker.address.tobytes())
    address = ucxx.UCXAddress.create_from_buffer(store.get(str(1 - RANK)))
    peer = ucxx.UCXEndpoint.create_from_worker_address(worker, address, True)

    def use():
        sent, received = np.full(COUNT, RANK + 1, np.uint8), np.zeros(COUNT, np.uint8)
        tag = ucxx.UCXXTag(0)
        receiving = worker.tag_recv(arr.Array(received), tag)
        for request in receiving, peer.tag_send(arr.Array(sent), tag):
            while not request.completed:
                worker.progress()
            request.check_error()
        assert (received == 2 - RANK).all()
        turn = store.add(f"turns of {RANK}", 1)
        while store.add(f"turns of {1 - RANK}", 0) < turn:
            worker.progress()

    return use
"""

JOB = """
import json, pathlib, sys
import numpy as np, torch, torch.distributed as dist
import ucc_safe, ucc_safe.launchers

RANK, COUNT, FOLDER = ucc_safe.launchers.detect().rank, 300_000, pathlib.Path(__file__).parent
{neighbour}

def use_ours(group=None):
    total = torch.full((COUNT,), RANK + 1.0)
    dist.all_reduce(total, group=group)
    assert total.eq(3).all()
    sending = dist.isend(torch.full((COUNT,), float(RANK)), 1 - RANK, group)
    dist.recv(total, 1 - RANK, group)
    sending.wait()
    assert total.eq(1 - RANK).all()

if sys.argv[1] == "before":
    use_theirs = connect()
    use_theirs()
ucc_safe.init()
use_ours()
if sys.argv[1] == "after":
    use_theirs = connect()
use_theirs()
use_ours()
later = dist.new_group([0, 1])
use_ours(later)
statuses = [ucc_safe.status(), ucc_safe.status(later)]
dist.destroy_process_group()
use_theirs()
(FOLDER / f"{{RANK}}.json").write_text(json.dumps(statuses))
"""


def check_job(launcher, neighbour, order, folder, **env):
    script = folder / "job.py"
    script.write_text(JOB.format(neighbour=neighbour))
    done = subprocess.run(
        ["timeout", "-k5", "90", *launcher, sys.executable, script, order],
        env=os.environ | {"UCC_SAFE_ENGINES": "ucc,gloo", "UCX_NET_DEVICES": "lo"} | env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    for rank in range(2):
        for status in json.loads((folder / f"{rank}.json").read_text()):
            if status["declined"]:  # The one reason to step aside.
                assert "which this process had loaded already" in status["declined"]["ucc"]
                assert status["declined"]["ucc"] in done.stderr
            assert status["engines"]["cpu"] == ["gloo" if status["declined"] else "ucc"]


def require(package):
    if importlib.util.find_spec(package) is None:  # To import it would load its UCX here.
        pytest.skip(f"{package} is not installed")


@pytest.mark.parametrize("order", ["before", "after"])
def test_mpi4py(order, tmp_path):
    require("mpi4py")
    launcher = mpirun("openmpi")
    programs = Path(shutil.which(launcher[0])).parent
    if "pml: ucx" not in subprocess.check_output([programs / "ompi_info"], text=True):
        pytest.skip("this Open MPI was built without UCX")
    # Without an RDMA card, Open MPI would not choose UCX by itself.
    env = {"OMPI_MCA_pml": "ucx", "OMPI_MCA_pml_ucx_tls": "any", "OMPI_MCA_pml_ucx_devices": "any"}
    if (library := programs.parent / "lib" / "libmpi.so.40").exists():
        env["MPI4PY_LIBMPI"] = str(library)
    check_job(launcher, MPI4PY, order, tmp_path, **env)


@pytest.mark.parametrize("order", ["before", "after"])
def test_ucxx(order, tmp_path):
    require("ucxx")
    check_job(torchrun(), UCXX, order, tmp_path)


def test_an_old_ucx_in_the_process_is_a_fallback_with_the_reason(run):
    if not (folder := os.environ.get("UCC_SAFE_TEST_OLD_UCX")):
        pytest.skip("UCC_SAFE_TEST_OLD_UCX names no folder with an old UCX")

    def body(me):
        for name in ("ucm", "ucs", "uct", "ucp"):  # libucm needs symbols of libucs, so lazily.
            assert libc.dlopen(f"{folder}/lib{name}.so.0".encode(), os.RTLD_LAZY)
        me.init()
        check_sum()
        return ucc_safe.status()

    libc = ctypes.CDLL(None)
    libc.dlopen.restype = ctypes.c_void_p
    outcome = run(body, engine="ucc,gloo", init=False)
    for status in outcome.values:
        assert status["engines"]["cpu"] == ["gloo"]
        reason = status["declined"]["ucc"]
        assert folder in reason and "which this process had loaded already" in reason
        assert reason in outcome.outputs[0]
