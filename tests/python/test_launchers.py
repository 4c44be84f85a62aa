"""`ucc_safe.init()` under real launchers, and its reading of their variables.

Each mpirun is taken from UCC_SAFE_TEST_OPENMPI or UCC_SAFE_TEST_MPICH, or else from PATH. The Slurm
tests start a one-node cluster of their own on loopback, which needs root.
"""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from mishaps import wait_until
from ucc_safe.launchers import Launch, detect, init, open_store, store_discovery
from ucc_safe.launchers.launch import StoreLocation
from ucc_safe.launchers.slurm import first_node

LAUNCHER_VARIABLES = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_", "TORCHELASTIC_"),
    *("OMPI_", "PMI", "MPI_LOCAL", "SLURM"),
)

JOB = """
import dataclasses, json, os, sys, time
import torch, torch.distributed as dist
import ucc_safe

before = dict(os.environ)
for lag in [0.3, 0]:
    launch = ucc_safe.init()
    total = torch.tensor([int(sys.argv[1]) + launch.rank])
    dist.all_reduce(total)
    assert dist.get_backend() == "ucc_safe"
    if launch.rank == 0:
        time.sleep(lag)  # The others then find the first store still there.
    dist.destroy_process_group()
assert dict(os.environ) == before
if launch.rank == 0:
    time.sleep(1)  # It must outlive the others, as when it saves a checkpoint.
os.write(1, json.dumps([*dataclasses.astuple(launch), total.item()]).encode() + b"\\n")
"""


@pytest.fixture(autouse=True)
def no_outer_launcher(monkeypatch):
    for name in [name for name in os.environ if name.startswith(LAUNCHER_VARIABLES)]:
        monkeypatch.delenv(name)


@pytest.fixture
def job(tmp_path):
    """A command that wants one more argument: the number to which each rank adds its own."""
    script = tmp_path / "job.py"
    script.write_text(JOB)
    return [sys.executable, str(script)]


def output_of(*command, **env):
    done = subprocess.run(
        ["timeout", "-k5", "90", *command],  # SIGTERM first lets a launcher end its ranks.
        env=os.environ | env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run(*command, **env):
    """Returns each rank's [rank, size, local rank, launcher, sum]."""
    return sorted(json.loads(line) for line in output_of(*command, **env).splitlines())


def two_ranks(launcher, total=1):
    return [[0, 2, 0, launcher, total], [1, 2, 1, launcher, total]]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun():
    options = ["--nproc-per-node=2", f"--master-port={free_port()}", "--no-python"]
    return [sys.executable, "-m", "torch.distributed.run", *options]


def mpirun(kind):
    variable = f"UCC_SAFE_TEST_{kind.upper()}"
    path = os.environ.get(variable)
    if not path:
        path = shutil.which("mpirun")
        mark = {"openmpi": "Open MPI", "mpich": "HYDRA"}[kind]
        if not path or mark not in subprocess.check_output([path, "--version"], text=True):
            pytest.skip(f"{kind}'s mpirun is neither on PATH nor named by {variable}")
    options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    return [path, *(options if kind == "openmpi" else []), "-n", "2"]


@pytest.fixture(scope="module")
def slurm_conf(tmp_path_factory):
    programs = ["munged", "mungekey", "slurmctld", "slurmd", "sinfo", "srun", "sbatch"]
    if os.geteuid() != 0 or not all(map(shutil.which, programs)):
        pytest.skip(f"a private Slurm cluster needs root and {', '.join(programs)}")
    folder = tmp_path_factory.mktemp("slurm")
    conf = folder / "slurm.conf"
    conf.write_text(f"""
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={free_port()}
SlurmdPort={free_port()}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=8
PartitionName=test Nodes=ALL Default=YES
""")
    subprocess.run(["mungekey", "--create", f"--keyfile={folder}/key"], check=True)
    files = [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed")]
    sinfo = ["env", f"SLURM_CONF={conf}", "sinfo", "--noheader", "--format=%T"]
    with contextlib.ExitStack() as daemons:

        def start(*command):
            daemon = daemons.enter_context(subprocess.Popen(["timeout", "-k5", "600", *command]))
            daemons.callback(daemon.terminate)

        start("munged", "--foreground", "--force", f"--socket={folder}/munge", *files)
        wait_until((folder / "munge").exists)
        start("slurmctld", "-D", "-f", conf)
        start("slurmd", "-D", "-f", conf, "-N", "localhost")
        wait_until(lambda: subprocess.run(sinfo, capture_output=True).stdout == b"idle\n")
        yield str(conf)


def test_no_launcher_is_a_world_of_one(job):
    assert run(*job, "5") == [[0, 1, 0, "none", 5]]


def test_torchrun(job):
    assert run(*torchrun(), *job, "0") == two_ranks("torchrun")


@pytest.mark.parametrize("kind", ["openmpi", "mpich"])
def test_two_mpirun_jobs_at_once(kind, job):
    launcher = mpirun(kind)
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda number: run(*launcher, *job, number), ["10", "20"]))
    assert results == [two_ranks(kind, 21), two_ranks(kind, 41)]


@pytest.mark.parametrize("kind", ["openmpi", "mpich"])
def test_mpirun_tells_the_host_of_rank_zero(kind, job, tmp_path):
    ssh = tmp_path / "local_shell"  # Two loopback addresses stand in for two hosts.
    ssh.write_text(
        '#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done\n'
        f'export TMPDIR="{tmp_path}/$1"; mkdir -p "$TMPDIR"; shift; exec sh -c "$*"\n'
    )
    ssh.chmod(0o700)
    hosts = "127.0.0.2,127.0.0.3"
    options = {
        "openmpi": ["--mca", "plm_rsh_agent", str(ssh), "--host", hosts],
        "mpich": ["-launcher", "fork", "-hosts", hosts],
    }[kind]
    assert run(*mpirun(kind), *options, *job, "0") == [[0, 2, 0, kind, 1], [1, 2, 0, kind, 1]]


def test_srun(slurm_conf, job):
    assert run("srun", "-n2", *job, "0", SLURM_CONF=slurm_conf) == two_ranks("slurm")


@pytest.mark.parametrize("address", [{}, {"MASTER_ADDR": "127.0.0.1"}], ids=["alone", "and host"])
def test_srun_with_a_port_given(slurm_conf, job, address):
    env = {"SLURM_CONF": slurm_conf, "MASTER_PORT": str(free_port()), **address}
    assert run("srun", "-n2", "--mpi=pmi2", *job, "0", **env) == two_ranks("slurm")


def test_torchrun_under_srun(slurm_conf, job):
    assert run("srun", "-n1", *torchrun(), *job, "0", SLURM_CONF=slurm_conf) == two_ranks(
        "torchrun"
    )


@pytest.mark.parametrize("kind", ["none", "openmpi", "mpich"])
def test_inside_sbatch(kind, slurm_conf, job, tmp_path):
    command = " ".join([*([] if kind == "none" else mpirun(kind)), *job, "0"])
    output, done = tmp_path / "output", tmp_path / "done"
    sbatch = ["sbatch", "--quiet", "-n2", "-o", output, "-e", tmp_path / "errors"]
    run(*sbatch, "--wrap", f"timeout 60 {command}; touch {done}", SLURM_CONF=slurm_conf)
    wait_until(done.exists)  # `sbatch --wait` looks only every ten seconds.
    assert run("cat", output) == ([[0, 1, 0, "none", 0]] if kind == "none" else two_ranks(kind))


@pytest.mark.parametrize("kind", ["openmpi", "mpich", "slurm"])
def test_doctor(kind, request):
    if kind == "slurm":
        launcher = ["env", f"SLURM_CONF={request.getfixturevalue('slurm_conf')}", "srun", "-n2"]
    else:
        launcher = mpirun(kind)
    report = json.loads(output_of(*launcher, sys.executable, "-m", "ucc_safe", "doctor", "--json"))
    assert (report["launcher"], report["job"]["result"]) == (kind, "passed")
    assert [host["ranks"] for host in report["hosts"]] == [[0, 1]]


def set_variables(monkeypatch, variables):
    for assignment in variables.split():
        monkeypatch.setenv(*assignment.split("="))


STEP = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3 SLURM_LOCALID=1"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (STEP, Launch(3, 4, 1, "slurm")),
        (f"{STEP} WORLD_SIZE=4", Launch(3, 4, 1, "slurm")),
        (f"{STEP} RANK=5 WORLD_SIZE=8", Launch(5, 8, 0, "env")),
        (f"{STEP} SLURM_STEP_ID=4294967290", Launch(0, 1, 0, "none")),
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
        (STEP, {"rank": 1, "world_size": 2}, "where 2 ranks should meet"),
    ],
)
def test_errors_say_what_to_set(variables, arguments, message, monkeypatch):
    set_variables(monkeypatch, variables)
    with pytest.raises(ValueError, match=message):
        init(**arguments)
    assert not dist.is_initialized()


def test_a_host_and_a_port_are_enough_under_a_launcher_that_cannot_be_asked(monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    monkeypatch.setattr(store_discovery, "_servers", {})
    stores = [open_store(Launch(rank, 2, rank, "mpich"), timedelta(seconds=9)) for rank in (0, 1)]
    assert [store.add("met", 1) for store in stores] == [1, 2]


@pytest.mark.parametrize("form", ["rank", "world_size", "query"])
def test_a_place_may_come_in_parts(run, form):
    def body(me):
        url = f"file://{me.folder}/store"
        if form == "query":
            return init(init_method=f"{url}?rank={me.rank}&world_size=2")
        place = {"rank": me.rank, "world_size": 2}
        os.environ[form.upper()] = str(place.pop(form))
        return init(init_method=url, **place)

    assert run(body, init=False).values == [Launch(rank, 2, 0, "none") for rank in range(2)]


@pytest.mark.parametrize(
    ("variables", "arguments"), [("RANK=3", {"world_size": 1}), ("WORLD_SIZE=1", {})]
)
def test_a_world_of_one_needs_no_rank(variables, arguments, monkeypatch):
    set_variables(monkeypatch, variables)
    assert init(backend="gloo", **arguments) == Launch(0, 1, 0, "none")
    dist.destroy_process_group()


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


def meet(job, rank, size=2, seconds=20, host="127.0.0.1"):
    location = StoreLocation(host, job, serves=rank == 0)
    launch = Launch(rank, size, rank, "slurm")
    return store_discovery.open_at_any_port(location, launch, timedelta(seconds=seconds))


def test_jobs_whose_ports_collide_do_not_mix(monkeypatch):
    ports = [free_port(), free_port()]
    monkeypatch.setattr(store_discovery, "candidate_ports", lambda job: ports)
    with ThreadPoolExecutor(4) as pool:
        first = pool.submit(meet, "first", 0)
        wait_until(lambda: store_discovery._ask("127.0.0.1", ports[0], "first"))
        second = list(pool.map(meet, ["second"] * 2, [0, 1]))
        first_member = meet("first", 1)
    assert second[0].port == second[1].port != first_member.port == first.result().port


def test_the_store_is_not_bound_to_what_the_hosts_name_resolves_to():
    job = uuid.uuid4().hex
    with ThreadPoolExecutor() as pool:
        server = pool.submit(meet, job, 0, host="127.0.1.1")
        meet(job, 1, host="127.0.0.2").set("key", "value")
    assert server.result().get("key") == b"value"


def test_a_timeout_names_who_is_missing():
    with pytest.raises(dist.DistStoreError, match=r"ranks 1 and 2 did not reach ucc_safe\.init"):
        meet(uuid.uuid4().hex, 0, size=3, seconds=0.2)
    with pytest.raises(dist.DistStoreError, match=r"did not answer on 127\.0\.0\.1"):
        meet(uuid.uuid4().hex, 1, seconds=0.2)
