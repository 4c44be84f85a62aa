"""`ucc_safe.init()` under real launchers.

Each mpirun is taken from UCC_SAFE_TEST_OPENMPI or UCC_SAFE_TEST_MPICH, or else from PATH. The Slurm
tests start a cluster of their own, with two nodes on loopback, which needs root.
"""

import contextlib
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from mishaps import wait_until

pytestmark = pytest.mark.tooling

LAUNCHER_VARIABLES = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_", "TORCHELASTIC_"),
    *("OMPI_", "PMI", "MPI_LOCAL", "SLURM", "FLUX_", "PALS_", "PET_", "MV2_", "JSM_", "ALPS_"),
)

NODES = ["127.0.0.2", "127.0.0.3"]  # Slurm's, named so that they resolve.

# It does not import torch, so it is quick.
DETECT = """
import os
from ucc_safe.launchers import detect

try:
    found = detect().world_size
except ValueError as error:
    found = "refused" if "srun --pty" in str(error) else error
os.write(1, f"<{found}>\\n".encode())
"""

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


@pytest.fixture
def detect(tmp_path):
    """A shell command that prints the world size in angle brackets."""
    script = tmp_path / "detect.py"
    script.write_text(DETECT)
    return f"{sys.executable} {script}"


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
    programs = ["munged", "mungekey", "slurmctld", "slurmd", "sinfo", "srun", "sbatch", "salloc"]
    if os.geteuid() != 0 or not all(map(shutil.which, programs)):
        pytest.skip(f"a private Slurm cluster needs root and {', '.join(programs)}")
    folder = tmp_path_factory.mktemp("slurm")
    conf = folder / "slurm.conf"
    conf.write_text(f"""
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={free_port()}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,bf_interval=1
SlurmdParameters=config_overrides
LaunchParameters=use_interactive_step
NodeName={NODES[0]} NodeHostname=a NodeAddr=127.0.0.1 Port={free_port()} CPUs=8
NodeName={NODES[1]} NodeHostname=b NodeAddr=127.0.0.1 Port={free_port()} CPUs=8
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
        for node in NODES:
            (folder / node).mkdir()
            start("slurmd", "-D", "-f", conf, "-N", node)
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


def test_srun_with_a_port_given(slurm_conf, job):
    env = {"SLURM_CONF": slurm_conf, "MASTER_PORT": str(free_port())}
    assert run("srun", "-n2", "--mpi=pmi2", *job, "0", **env) == two_ranks("slurm")


def test_a_heterogeneous_step_whose_node_0_is_listed_last(slurm_conf, job):
    first, second = (["--quiet", "-w", node, *job, "0"] for node in reversed(NODES))
    ranks = run("srun", *first, ":", *second, SLURM_CONF=slurm_conf)
    assert ranks == [[0, 2, 0, "slurm", 1], [1, 2, 0, "slurm", 1]]


def test_pals_with_the_apinfo_file_that_slurm_writes(slurm_conf, job):
    srun = ["srun", "-N2", "--mpi=cray_shasta", "env", "-u", "SLURM_STEP_NUM_TASKS"]
    ranks = run(*srun, *job, "0", SLURM_CONF=slurm_conf)
    assert ranks == [[0, 2, 0, "pals", 1], [1, 2, 0, "pals", 1]]


@pytest.mark.parametrize(
    ("command", "typed", "sizes"),
    [
        ("srun -n2 --pty sh", "{0}; srun --overlap -n2 sh -c 'timeout 60 {0}; :'", "refused 2 2"),
        ("srun -n2 --pty sh -c '{0}; :'", "", "2"),
        ("salloc -n2", "{0}; srun {0}", "1 2 2"),
    ],
    ids=["shell", "script", "interactive step"],
)
def test_slurm_on_a_terminal(command, typed, sizes, slurm_conf, detect):
    on_terminal = [sys.executable, "-c", "import pty, sys; pty.spawn(sys.argv[1:])"]
    on_terminal += ["timeout", "--foreground", "-k5", "60"]
    done = subprocess.run(
        [*on_terminal, *shlex.split(command.format(detect))],
        env=os.environ | {"SLURM_CONF": slurm_conf, "SHELL": "/bin/sh"},
        input=f"{typed.format(detect)}; exit\n",
        capture_output=True,
        text=True,
    )
    assert re.findall("<(.*)>", done.stdout) == sizes.split(), done.stdout + done.stderr


def test_a_batch_script_that_a_task_submits_is_a_world_of_one(slurm_conf, detect, tmp_path):
    output, done = tmp_path / "output", tmp_path / "done"
    sbatch = f"sbatch --quiet -o {output} --wrap '{detect}; touch {done}'"
    run("srun", "-n2", "sh", "-c", f"[ $SLURM_PROCID = 1 ] || {sbatch}", SLURM_CONF=slurm_conf)
    wait_until(done.exists)
    assert output.read_text() == "<1>\n"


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
