"""Training through random kills, freezes and partitions, also in the middle of a recovery.

The test stands in for the launcher, but kills nobody that is frozen or cut off: they come back, and
must not go on as a second job. `UCC_SAFE_TEST_SEEDS=100:200 pytest -m slow -rP` picks the seeds.
"""

import contextlib
import gc
import itertools
import json
import os
import random
import signal
import time
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import ucc_safe
from elastic_training import check_weights, make_state, train
from hosts import hosts_fixture  # noqa: F401
from mishaps import wait_until
from ucc_safe import _backend, elastic, recovery
from ucc_safe.elastic import snapshot

SEEDS = range(*map(int, os.environ.get("UCC_SAFE_TEST_SEEDS", "2:500").split(":")))
PORT = 29500  # In a network of our own.
PHASES = {
    "shrink": (recovery._Shrink, "attempt"),
    "grow": (_backend, "create_standalone"),
    "transfer": (snapshot, "broadcast"),
}


def announce(folder, phase):
    owner, name = PHASES[phase]
    original = getattr(owner, name)

    def announced(*args):
        (folder / phase).touch()
        return original(*args)

    setattr(owner, name, announced)


def work(folder, name):
    """Logs the groups through which its state has passed, once the last has made two commits."""

    def function(state):
        members = [None] * dist.get_world_size()
        dist.all_gather_object(members, name)
        state.groups.append([dist.group.WORLD.group_name, members])
        commits = itertools.count()

        def is_done(state):
            if next(commits) == 2:
                (folder / f"{name}.{len(state.groups)}.groups").write_text(json.dumps(state.groups))
            time.sleep(0.02)
            dist.all_reduce(stop := torch.tensor(int((folder / "stop").exists())))
            return stop > 0

        train(state, is_done)

    state = make_state()
    state.groups = []
    for phase in PHASES:
        announce(folder, phase)
    try:
        ucc_safe.init(timeout=timedelta(seconds=8))
        (folder / f"{name}.joined").touch()
        elastic.run(function)(state)
    except RuntimeError as error:
        # DDP wraps our errors.
        assert isinstance(error, dist.DistError) or "rank" in str(error)
        traceback.print_exc()
        return "error"
    check_weights(state.model.state_dict(), state.step)
    return "exact"


class Job:
    def __init__(self, folder, cluster, choose):
        self.folder, self.cluster, self.random = folder, cluster, choose
        self.size = choose.randint(2, 5)
        self.environment = {
            "UCC_SAFE_ENGINES": choose.choice(["shm,ucc", "shm,gloo", "gloo"]),
            "UCC_SAFE_PEER_TIMEOUT": "1",
            "UCC_SAFE_RUN_STORE": f"{cluster[0].addresses['eth0']} {PORT} job",
            "MASTER_ADDR": cluster[0].addresses["eth0"],
            "MASTER_PORT": str(PORT),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "WORLD_SIZE": str(self.size),
        }
        self.pids, self.hosts, self.killed = {}, {}, set()

    def fork(self, name, host, function):
        if (pid := os.fork()) == 0:
            try:
                host.enter()
                os.dup2(os.open(self.folder / f"{name}.log", os.O_WRONLY | os.O_CREAT), 2)
                (self.folder / f"{name}.result").write_text(function())
            except BaseException:
                os.write(2, traceback.format_exc().encode())
            finally:
                os._exit(0)
        self.pids[name], self.hosts[name] = pid, host

    def start_store(self):
        def serve():
            _store = dist.TCPStore("127.0.0.1", PORT, is_master=True, wait_for_workers=False)
            (self.folder / "store").touch()
            time.sleep(120)

        self.fork("store", self.cluster[0], serve)
        wait_until((self.folder / "store").exists)

    def start_worker(self, rank, suffix=""):
        def main():
            os.environ.update(self.environment, RANK=str(rank), UCC_SAFE_RUN_SUFFIX=suffix)
            gc.freeze()
            return work(self.folder, f"{rank}{suffix}")

        self.fork(f"{rank}{suffix}", self.random.choice(self.cluster), main)

    def running(self):
        flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
        workers = (name for name in self.pids if name != "store")
        return [name for name in workers if not os.waitid(os.P_PID, self.pids[name], flags)]

    def await_phase(self, phase):
        (self.folder / phase).unlink(missing_ok=True)
        deadline = time.monotonic() + 2.5
        wait_until(lambda: (self.folder / phase).exists() or time.monotonic() > deadline)

    def strike(self):
        kind = self.random.choice(["kill", "kill", "freeze", "partition"])
        victims = self.random.sample(self.running(), min(1, len(self.running())))
        if kind == "partition":
            host = self.random.choice(self.cluster)
            host.drop("iifname eth0")
            for other in set(self.cluster) - {host}:
                other.drop(f"ip saddr {host.addresses['eth0']}")
            victims = [name for name in self.running() if self.hosts[name] is host]
        for name in victims:
            if kind != "partition":
                os.kill(self.pids[name], signal.SIGKILL if kind == "kill" else signal.SIGSTOP)
            if kind == "kill":
                self.killed.add(name)
            self.start_worker(int(name.partition("-")[0]), f"-{len(self.pids)}")
        print(kind, victims)

    def heal(self):
        for host in self.cluster:
            host.command("nft", "flush", "ruleset")
        for pid in self.pids.values():
            os.kill(pid, signal.SIGCONT)

    def play(self):
        self.start_store()
        for rank in range(self.size):
            self.start_worker(rank)
        wait_until(lambda: len(list(self.folder.glob("*.joined"))) == self.size)
        for fault in range(self.random.randint(1, 3)):
            if fault:
                self.await_phase(self.random.choice(list(PHASES)))
            time.sleep(self.random.uniform(0, self.random.choice([0.01, 0.1, 0.4])))
            self.strike()
        time.sleep(self.random.uniform(0, 3))
        self.heal()
        time.sleep(self.random.uniform(0, 1))
        (self.folder / "stop").touch()
        wait_until(
            lambda: not any((self.folder / f"{one}.joined").exists() for one in self.running())
        )
        return set(self.pids) - {"store", *self.running(), *self.killed}

    def end(self):
        for pid in reversed(self.pids.values()):  # The store last.
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in SEEDS if seed > 1)]
)
def test_one_job_ends_with_the_exact_weights_or_an_error(hosts, tmp_path, seed):
    (folder := tmp_path / "job").mkdir()
    job = Job(folder, hosts(3), random.Random(seed))
    try:
        ended = job.play()
    finally:
        job.end()
    results = {}
    for name in ended:
        assert (folder / f"{name}.result").exists(), (folder / f"{name}.log").read_text()
        results[name] = (folder / f"{name}.result").read_text()
    histories = []
    for path in folder.glob("*.groups"):
        with contextlib.suppress(ValueError):  # Its writer was killed.
            histories.append(json.loads(path.read_text()))
    longest = max(histories, key=len, default=[])
    assert all(one == longest[: len(one)] for one in histories), f"two jobs: {histories}"
    print(f"seed {seed}: {'exact' if 'exact' in results.values() else 'error'} {results}")
