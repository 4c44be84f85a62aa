"""`ucc_safe.init()` with the variables that launchers set, and no launcher."""

import os
import socket
import struct
import threading
from datetime import timedelta

import pytest
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from test_launchers import free_port, no_outer_launcher  # noqa: F401

from ranks import check_sum
from ucc_safe.launchers import Launch, detect, init, open_store
from ucc_safe.launchers.location import StoreLocation, locate_store
from ucc_safe.launchers.slurm import first_node


def set_variables(monkeypatch, variables):
    for assignment in variables.split():
        monkeypatch.setenv(*assignment.split("="))


STEP = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3 SLURM_LOCALID=1"
FLUX = "FLUX_JOB_ID=f1 FLUX_JOB_SIZE=6 FLUX_TASK_RANK=5 FLUX_TASK_LOCAL_ID=2"
PALS = "PALS_APID=a PALS_RANKID=2 PALS_LOCAL_RANKID=1"
POD = "PET_NNODES=3 PET_NODE_RANK=2"
SHELL = f"{STEP} SLURM_PROCID=0 SLURM_PTY_PORT=40000"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (STEP, Launch(3, 4, 1, "slurm")),
        (f"{STEP} WORLD_SIZE=4", Launch(3, 4, 1, "slurm")),
        (f"{STEP} RANK=5 WORLD_SIZE=8", Launch(5, 8, 0, "env")),
        (f"{STEP} SLURM_STEP_ID=4294967290", Launch(0, 1, 0, "none")),
        (f"{STEP} SLURM_STEP_ID=-6", Launch(0, 1, 0, "none")),
        (f"{SHELL} SLURM_STEP_NUM_TASKS=1", Launch(0, 1, 1, "slurm")),
        (f"{STEP} {PALS} PMI_RANK=3 PMI_SIZE=4", Launch(3, 4, 1, "slurm")),
        (f"{SHELL} SLURM_STEP_NUM_TASKS=1 {PALS} PMI_SIZE=3", Launch(2, 3, 1, "pals")),
        (f"{PALS} PALS_APINFO=/missing WORLD_SIZE=3", Launch(2, 3, 1, "pals")),
        (f"{STEP} {PALS} {FLUX}", Launch(5, 6, 2, "flux")),
        (f"{POD} PET_NPROC_PER_NODE=auto", Launch(2, 3, 0, "kubeflow")),
        (f"{POD} RANK=5 WORLD_SIZE=6 TORCHELASTIC_RUN_ID=a", Launch(5, 6, 0, "torchrun")),
        ("PET_NNODES=1 PET_NODE_RANK=0 PET_NPROC_PER_NODE=8", Launch(0, 1, 0, "none")),
        ("PMI_RANK=0 PMI_SIZE=1 PMIX_RANK=0", Launch(0, 1, 0, "none")),
    ],
)
def test_detect(variables, expected, monkeypatch):
    set_variables(monkeypatch, variables)
    assert detect() == expected


@pytest.mark.parametrize(
    ("variables", "arguments", "message"),
    [
        ("RANK=4 WORLD_SIZE=4", {}, "RANK is '4', but must be a number from 0 to 3"),
        ("RANK=0 WORLD_SIZE=two", {}, "WORLD_SIZE is 'two'"),
        ("RANK=0 WORLD_SIZE=2", {}, "set MASTER_ADDR and MASTER_PORT"),
        ("RANK=1", {}, "set WORLD_SIZE too"),
        ("WORLD_SIZE=2", {}, "set RANK too"),
        ("", {"rank": 0}, "or pass world_size"),
        ("MPI_LOCALRANKID=0", {}, "did not set PMI_SIZE"),
        ("MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2 PMI_RANK=0 PMI_SIZE=2", {}, "set MASTER_ADDR"),
        (f"{STEP} SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=n[1-", {}, "cannot read the Slurm"),
        (f"{STEP} SLURM_STEP_ID=next", {}, "SLURM_STEP_ID is 'next'"),
        (SHELL, {}, "shell of `srun --pty` with 4 tasks"),
        (f"{FLUX} FLUX_JOB_NNODES=2", {}, r"PMI_FD is not set\): set MASTER_ADDR"),
        (f"{PALS} PALS_LOCAL_SIZE=3", {}, "did not set PALS_APINFO"),
        (POD, {}, "where 3 ranks should meet"),
        (f"{POD} PET_NPROC_PER_NODE=8", {}, "start the script with torchrun"),
        (f"{POD} PET_NNODES=1:4", {}, "start the script with torchrun"),
        ("PET_NNODES=2 PET_RDZV_ENDPOINT=a:1", {}, "start the script with torchrun"),
        ("PMI_RANK=0 PMI_SIZE=2", {}, "PMI_RANK is set, but not by a known launcher"),
        ("PMIX_RANK=0", {}, "PMIX_RANK is set"),
        ("MV2_COMM_WORLD_RANK=0 MV2_COMM_WORLD_SIZE=2", {}, "MV2_COMM_WORLD_RANK is set"),
        (STEP, {"rank": 1, "world_size": 2}, "where 2 ranks should meet"),
        (STEP, {"rank": -1, "world_size": -1}, "did not set SLURM_STEP_NODELIST"),
        (STEP, {"rank": 4}, "rank 4 is out of range for a size of 4"),
    ],
)
def test_errors_say_what_to_set(variables, arguments, message, monkeypatch):
    set_variables(monkeypatch, variables)
    with pytest.raises(ValueError, match=message):
        init(**arguments)
    assert not dist.is_initialized()


@pytest.mark.parametrize(
    ("launcher", "variables"),
    [
        ("env", "RANK={rank} WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT={port}"),
        (
            "kubeflow",
            "PET_NNODES=2 PET_NODE_RANK={rank} PET_MASTER_ADDR=127.0.0.1 PET_MASTER_PORT={port}",
        ),
        ("flux", "FLUX_JOB_ID={port} FLUX_JOB_SIZE=2 FLUX_JOB_NNODES=1 FLUX_TASK_RANK={rank}"),
        ("pals", "PALS_APID={port} PMI_SIZE=2 PALS_LOCAL_SIZE=2 PALS_RANKID={rank}"),
    ],
)
def test_ranks_make_one_job_and_then_another(run, launcher, variables):
    port = free_port()

    def body(me):
        assignments = variables.format(rank=me.rank, port=port).split()
        os.environ.update(one.split("=") for one in assignments)
        for _ in range(2):
            launch = init(timeout=timedelta(seconds=20))
            check_sum()
            dist.destroy_process_group()
        return launch

    outcome = run(body, init=False)
    assert outcome.values == [Launch(rank, 2, 0, launcher) for rank in range(2)]
    assert outcome.outputs == ["", ""]


def test_flux_on_several_hosts_is_asked_over_pmi(monkeypatch):
    replies = {
        "cmd=get_my_kvsname": "cmd=my_kvsname rc=0 kvsname=\u01921",
        "cmd=barrier_in": "cmd=barrier_out rc=0",
        "cmd=get kvsname=\u01921 key=ucc_safe_host": "cmd=get_result rc=0 value=node7",
    }

    def answer():
        with server, server.makefile(encoding="utf-8") as requests:
            for request in requests:
                server.sendall(f"{replies[request.strip()]}\n".encode())

    server, client = socket.socketpair()
    with client:
        thread = threading.Thread(target=answer)
        thread.start()
        set_variables(monkeypatch, f"{FLUX} FLUX_JOB_NNODES=2 PMI_RANK=5 PMI_FD={client.fileno()}")
        location = locate_store(detect(), 5, timeout=20)
    thread.join()
    assert (location.host, location.serves) == ("node7", False)


def apinfo(version=5, first_node=1):
    """Three tasks on two nodes."""
    tasks = struct.pack("9i", 0, 0, first_node, 0, 0, 0, 1, 0, 0)
    nodes = struct.pack("i64si64s", 0, b"node-a", 1, b"node-b")
    tables = [0, 0, 0, 0, 0, 0, 12, 160, 3, 68, 160 + len(tasks), 2]
    return struct.pack("iN" + "NNi" * 4, version, 0, *tables).ljust(160) + tasks + nodes


def test_pals_gives_the_size_and_the_host_of_rank_zero_in_a_file(monkeypatch, tmp_path):
    (tmp_path / "apinfo").write_bytes(apinfo())
    set_variables(monkeypatch, f"{PALS} PALS_LOCAL_SIZE=2 PALS_APINFO={tmp_path}/apinfo")
    assert detect() == Launch(2, 3, 1, "pals")
    assert locate_store(detect(), 2, timeout=1) == StoreLocation("node-b", False, job="pals a")


@pytest.mark.parametrize(
    "content",
    [b"", apinfo()[:-9], apinfo(version=99), apinfo(first_node=-1), b"\xff" * 400],
    ids=["empty", "short", "version", "node", "offsets"],
)
def test_a_bad_apinfo_file(content, monkeypatch, tmp_path):
    (tmp_path / "apinfo").write_bytes(content)
    set_variables(monkeypatch, f"{PALS} PALS_APINFO={tmp_path}/apinfo")
    with pytest.raises(ValueError, match=r"cannot read PALS_APINFO.*set RANK"):
        detect()


def test_a_host_and_a_port_are_enough_under_a_launcher_that_cannot_be_asked(monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    stores = [open_store(Launch(rank, 2, rank, "mpich"), timedelta(seconds=9)) for rank in (0, 1)]
    assert [store.add("met", 1) for store in stores] == [1, 2]


@pytest.mark.parametrize("form", ["rank", "world_size", "query"])
def test_a_place_may_come_in_parts(run, form):
    def body(me):
        os.environ["PMIX_RANK"] = str(me.rank)  # An unknown launcher is no obstacle.
        url = f"file://{me.folder}/store"
        if form == "query":
            return init(init_method=f"{url}?rank={me.rank}&world_size=2")
        place = {"rank": me.rank, "world_size": 2}
        os.environ[form.upper()] = str(place.pop(form))
        return init(init_method=url, **place)

    assert run(body, init=False).values == [Launch(rank, 2, 0, "none") for rank in range(2)]


@pytest.mark.parametrize(
    ("variables", "arguments"),
    [("RANK=3", {"world_size": 1}), ("WORLD_SIZE=1", {}), (SHELL, {"world_size": 1})],
)
def test_a_world_of_one_needs_no_rank(variables, arguments, monkeypatch):
    set_variables(monkeypatch, variables)
    assert init(backend="gloo", **arguments) == Launch(0, 1, 0, "none")
    dist.destroy_process_group()


def test_a_timeout_in_seconds_is_refused():
    with pytest.raises(TypeError, match="timedelta, not 30"):
        init(timeout=30)


def test_arguments_win(monkeypatch, tmp_path):
    set_variables(monkeypatch, STEP)
    launch = init(backend="gloo", rank=0, world_size=1, init_method=f"file://{tmp_path}/store")
    try:
        assert launch == Launch(0, 1, 1, "slurm")
        assert dist.get_backend() == "gloo"
        assert (tmp_path / "store").exists()
        with pytest.raises(ValueError, match="exists already"):
            init()
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("node_list", "first"),
    [
        ("node7", "node7"),
        ("gpu-a,gpu-b", "gpu-a"),
        ("node[007-012,20],login", "node007"),
        ("rack[2,4]-gpu[08-09].ib,x[1-2]", "rack2-gpu08.ib"),
        ("n[1-99999999999]", "n1"),
    ],
)
def test_first_node(node_list, first):
    assert first_node(node_list) == first


@settings(derandomize=True, database=None, deadline=None)
@given(st.text("ab019-,[] "))
def test_any_node_list_gives_a_name_or_a_clear_error(node_list):
    try:
        assert set(first_node(node_list)) <= set("ab019-")
    except ValueError as error:
        assert "set MASTER_ADDR" in str(error)
