"""`ucc-safe run`, and what survivors hear under torchrun."""

import contextlib
import os
import re
import runpy
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

from mishaps import wait_until
from ucc_safe import cli

RUN = [sys.executable, "-m", "ucc_safe", "run"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
EXAMPLE = Path(__file__).parents[2] / "examples" / "survive_a_lost_rank.py"
HEADER = """
import os, pathlib, signal, sys, time
import torch, torch.distributed as dist, ucc_safe

def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\\n").encode())

rank, is_replacement = int(os.environ["RANK"]), bool(os.environ.get("UCC_SAFE_RUN_SUFFIX"))
say("started", rank, os.getpid())
"""
# Runs until a replacement has joined. FAULT is called before each step.
LOOP = """
ucc_safe.init()
size = int(os.environ["WORLD_SIZE"])

@ucc_safe.elastic.run
def count(state):
    say("running", rank, "of", dist.get_world_size())
    while True:
        FAULT
        dist.all_reduce(new := torch.tensor(int(is_replacement)))
        if new and dist.get_world_size() == size:
            return
        time.sleep(0.02)
        state.step += 1
        state.commit()

count(state := ucc_safe.elastic.State(step=0))
say("ended", rank, "as", dist.get_rank(), "with state", state.step > 0)
"""


class Launcher:
    def __init__(self, folder, number, command, env):
        self.log = folder / f"launcher{number}.txt"
        env = os.environ | {"TMPDIR": str(folder), "UCC_SAFE_PEER_TIMEOUT": "3"} | env
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)

    @property
    def output(self):
        return self.log.read_text()

    def wait(self, status):
        assert self.process.wait(150) == status, self.output
        return self.output

    def workers(self):
        return [int(pid) for pid in re.findall(r"started \d+ (\d+)", self.output)]

    def kill(self, number=signal.SIGKILL):
        """Takes the whole node down."""
        if self.process.poll() is None:
            children = Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children")
            for pid in [self.process.pid, *map(int, children.read_text().split())]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)


@pytest.fixture
def launch(tmp_path):
    launchers = []

    def launch(source, *flags, command=RUN, **env):
        script = source
        if isinstance(source, str):
            (script := tmp_path / f"job{len(launchers)}.py").write_text(HEADER + source)
        command = [*command, "--local-addr=127.0.0.1", *flags, script]
        launchers.append(Launcher(tmp_path, len(launchers), command, env))
        return launchers[-1]

    yield launch
    for launcher in launchers:
        launcher.kill()
        launcher.process.wait()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def replacing(count, workers=3):
    return ["--standalone", f"--nproc-per-node={workers}", f"--max-replacements={count}"]


@pytest.mark.parametrize("chosen", [{}, {"UCC_SAFE_REPLACE": "nccl"}])
def test_a_job_that_succeeds_gets_the_settings_and_leaves_nothing(launch, tmp_path, chosen):
    script = tmp_path / "job.sh"
    script.write_text('echo "$UCC_SAFE_REPLACE in $UCC_SAFE_REPORT_DIR"')
    output = launch(script, "--standalone", "--no-python", "sh", **chosen).wait(0)
    replaced, folder = output.strip().split(" in ")
    assert replaced == chosen.get("UCC_SAFE_REPLACE", "nccl,gloo")
    assert Path(folder).parent == tmp_path and not Path(folder).exists()


def test_a_failed_job_ends_with_the_cause_and_not_with_an_old_report(launch, tmp_path):
    source = """
ucc_safe.init()
if rank == 1:
    os.kill(os.getpid(), signal.SIGKILL)
time.sleep(1)
dist.barrier()
"""
    (tmp_path / "rank-0-00000000000000aa.json").write_text("{")
    flags = ["--standalone", "--nproc-per-node=2"]
    output = launch(source, *flags, UCC_SAFE_REPORT_DIR=str(tmp_path)).wait(1)
    assert "[rank0]: ucc_safe.PeerError" in output
    verdict = output.rpartition("=====")[2]
    assert re.search(r"rank 1 .*SIGKILL", verdict, re.I) and "Skipped" not in verdict, verdict


def test_under_torchrun_survivors_hear_of_a_kill(launch):
    source = """
ucc_safe.init()
dist.barrier()
if rank == 1:
    os.kill(os.getpid(), signal.SIGKILL)
if rank == 2:
    time.sleep(100)
try:
    dist.barrier()
except ucc_safe.PeerError as error:
    say("rank 0 blames", error.ranks)
"""
    output = launch(source, "--standalone", "--nproc-per-node=3", command=TORCHRUN).wait(1)
    assert "rank 0 blames [1]" in output
    assert re.search(r"rank 2\] error: PeerError: rank 1 .* died", output), output


@pytest.mark.slow
def test_stopping_the_launcher_blames_nobody(launch):
    source = "ucc_safe.init()\nsay('ready')\ntime.sleep(100)"
    launcher = launch(source, *replacing(1, 2))
    wait_until(lambda: launcher.output.count("ready") == 2)
    launcher.process.terminate()
    assert "PeerError" not in launcher.wait(128 + signal.SIGTERM)
    assert not any(Path(f"/proc/{pid}").exists() for pid in launcher.workers())


@pytest.mark.parametrize("flag", ["--max-restarts=1", "--nnodes=1:2", "--max-replacements=-1"])
def test_flags_that_cannot_work(flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["run", "--max-replacements=1", flag, "job.py"])
    assert "error: --max-replacements" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "status", "message"),
    [
        ("--nproc-per-node=0", 2, "must be positive"),
        ("--nnodes=0", 1, "min_nodes must be > 0"),
        ("--no-python", 1, "No such file or directory: 'missing'"),
    ],
)
def test_a_job_that_cannot_start_gives_no_traceback(launch, flag, status, message):
    output = launch(Path("missing"), "--standalone", flag).wait(status)
    assert message in output and "Traceback" not in output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_wait_for_other_nodes_and_leaves_no_folder(launch, tmp_path, number):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(100)
        flags = ["--nnodes=2", "--node-rank=1", f"--master-port={silent.getsockname()[1]}"]
        launcher = launch("", *flags, command=["env", "--default-signal=INT", *RUN])
        with silent.accept()[0]:
            launcher.process.send_signal(number)
            assert "Traceback" not in launcher.wait(-number)
    assert not list(tmp_path.glob("ucc_safe-*"))


def test_a_lost_worker_that_exits_with_0_is_replaced_and_can_init_again(launch):
    source = """
ucc_safe.init()
if not is_replacement:
    if rank == 1:
        os._exit(0)
    ucc_safe.shrink()
    ucc_safe.grow(wait_for=1)
dist.barrier()
dist.destroy_process_group()
ucc_safe.init()
dist.barrier()
say("ended")
"""
    assert launch(source, *replacing(1, 2)).wait(0).count("ended") == 2


def test_a_frozen_rank_0_of_two_is_killed_and_replaced_in_its_place(launch):
    fault = "(rank, state.step, is_replacement) == (0, 3, False) and os.kill(os.getpid(), 19)"
    output = launch(LOOP.replace("FAULT", fault), *replacing(1, 2), "--tee=3").wait(0)
    assert re.search(r"lost rank 0 \(pid \d+, SIGKILL\); starting replacement 1 of 1", output)
    assert output.count("started") == 3
    assert "ended 0 as 0 with state True" in output and "ended 1 as 1 with state True" in output


@pytest.mark.slow
def test_one_loss_too_many_fails_the_job(launch):
    source = "is_replacement and sys.exit(3)\n" + LOOP
    fault = "(rank, state.step) == (1, 3) and os.kill(os.getpid(), 9)"
    output = launch(source.replace("FAULT", fault), *replacing(1, 2)).wait(1)
    assert "exit code 3), and all 1 replacements are used up" in output


def test_an_error_of_the_program_is_not_replaced(launch):
    fault = "if (rank, state.step) == (1, 3): raise KeyError('a bug')"
    output = launch(LOOP.replace("FAULT", fault), *replacing(5, 2)).wait(1)
    assert output.count("started") == 2 and "a bug" in output.rpartition("=====")[2]


def test_an_error_of_the_program_ends_a_rank_that_is_stuck_elsewhere(launch):
    fault = "if state.step == 3: time.sleep(600) if rank else {}['a bug']"
    assert "a bug" in launch(LOOP.replace("FAULT", fault), *replacing(1, 2)).wait(1)


@pytest.mark.parametrize("is_static", [False, True])
def test_the_stores_of_one_node_listen_on_loopback(launch, is_static):
    source = """
import subprocess
dist.init_process_group("gloo")
for line in subprocess.check_output(["ss", "-Hltnp"], text=True).splitlines():
    if f"pid={os.getppid()}," in line:
        say("listens on", line.split()[3].rpartition(":")[0])
"""
    flags = [f"--master-port={free_port()}"] if is_static else []
    assert set(re.findall(r"listens on (.*)", launch(source, *flags).wait(0))) == {"127.0.0.1"}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.slow
def test_a_loss_outside_the_loop_fails_the_job(launch, when):
    die = "rank == 1 and os.kill(os.getpid(), 9)\n"
    source = f"{die}ucc_safe.init()" if when == "before" else f"ucc_safe.init()\n{die}"
    assert launch(source, *replacing(1, 2)).wait(1).count("started") == 2


@pytest.mark.slow
def test_a_job_may_finish_before_the_replacement_comes(launch):
    source = "is_replacement and time.sleep(1000)\n" + LOOP
    fault = "rank == 1 and os.kill(os.getpid(), 9)\n        if dist.get_world_size() == 1: return"
    assert launch(source.replace("FAULT", fault), *replacing(1, 2)).wait(0).count("ended") == 1


@pytest.mark.parametrize(
    ("rendezvous", "number"),
    [("static", signal.SIGKILL), ("c10d", signal.SIGSTOP)],
)
@pytest.mark.slow
def test_the_same_command_replaces_a_lost_node(launch, rendezvous, number):
    """With c10d, the store is outside the job, and the node that is lost has rank 0."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    port = store.port if rendezvous == "c10d" else free_port()

    def node(index):
        flags = ["--nnodes=2", "--max-replacements=1", f"--rdzv-endpoint=127.0.0.1:{port}"]
        if rendezvous == "static":
            flags += [f"--node-rank={index}"]
        else:
            flags += ["--rdzv-backend=c10d", "--rdzv-conf=is_host=0"]
        return launch(LOOP.replace("FAULT", ""), *flags)

    first, second = node(0), node(1)
    wait_until(lambda: "running" in second.output)
    if rendezvous == "c10d" and "started 0" in first.output:
        first, second = second, first
    second.kill(number)
    wait_until(lambda: "of 1" in first.output)
    rank = re.search(r"started (\d)", second.output)[1]
    assert f"ended {rank} as {rank} with state True" in node(1).wait(0)
    assert first.wait(0).count("started") == 1


@pytest.mark.slow
def test_the_example_ends_with_the_loss_of_a_single_process(launch):
    output = launch(EXAMPLE, *replacing(1)).wait(0)
    example = runpy.run_path(str(EXAMPLE))
    state = example["make_state"]()
    for step in range(example["STEPS"] + 1):
        state.optimizer.zero_grad()
        (loss := example["share_of_loss"](state.model, step, 0, 1)).backward()
        state.optimizer.step()
    assert "step 7: training on 2 ranks" in output
    assert float(re.search(r"loss (\S+)", output)[1]) == pytest.approx(loss.item(), abs=1e-4)
