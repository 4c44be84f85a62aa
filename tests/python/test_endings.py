"""What a program may still do with its groups as it ends."""

import subprocess
import sys

import pytest

PREAMBLE = """
import atexit, multiprocessing, threading, time, weakref
from concurrent.futures import ThreadPoolExecutor
import torch, torch.distributed as dist

def init():
    dist.init_process_group("ucc_safe", store=dist.HashStore(), rank=0, world_size=1)

def call(name, delay=0):
    time.sleep(delay)
    try:
        dist.all_reduce(torch.ones(1))
        print(name, "worked", flush=True)
    except Exception as error:
        print(name, type(error).__name__, flush=True)
"""


@pytest.fixture
def output_of(tmp_path):
    def output_of(script, complaint=""):
        (tmp_path / "script.py").write_text(PREAMBLE + script)
        done = subprocess.run(
            [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=120
        )
        assert (done.returncode, done.stderr.strip().rpartition("\n")[2]) == (0, complaint)
        return sorted(done.stdout.splitlines())

    return output_of


def test_groups_serve_until_modules_are_torn_down(output_of):
    script = """
class Trainer:
    def __del__(self):
        call("del")

trainer = Trainer()
weakref.finalize(trainer, call, "finalizer")
atexit.register(call, "atexit")
init()
threading.Thread(target=call, args=("thread", 0.3)).start()
"""
    assert output_of(script) == [
        "atexit worked",
        "del AbortedError",
        "finalizer worked",
        "thread worked",
    ]


def test_a_finalizer_that_raises_is_no_failure_of_the_rank(output_of, tmp_path, monkeypatch):
    monkeypatch.setenv("UCC_SAFE_REPORT_DIR", str(tmp_path / "reports"))
    output_of("init(); weakref.finalize(init, {}.pop, 1)", "[rank0]: KeyError: 1")
    assert not list(tmp_path.glob("reports/*"))


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_threads_of_a_multiprocessing_child_finish_their_calls(output_of, method):
    script = f"""
def main():
    global pool
    init()
    pool = ThreadPoolExecutor()
    pool.submit(call, "pool", 0.3)
    threading.Thread(target=call, args=("thread", 0.6)).start()

if __name__ == "__main__":
    child = multiprocessing.get_context({method!r}).Process(target=main)
    child.start()
    child.join()
"""
    assert output_of(script) == ["pool worked", "thread worked"]


TWO_RANKS = """
import os, sys
rank = int(os.fork() == 0)
store = f"file://{os.getcwd()}/store"
dist.init_process_group("ucc_safe", init_method=store, rank=rank, world_size=2)
dist.barrier()
"""


@pytest.mark.parametrize(
    "ending",
    [
        "sys.excepthook = lambda *_: os._exit(1); raise ValueError('no more ' + 'disk')",
        "sys.stderr = open(os.devnull, 'w'); sys.exit('no more ' + 'disk')",
        "sys.stderr = open(os.devnull, 'w'); exit('no more ' + 'disk')",
        "sys.stderr = open(os.devnull, 'w'); raise SystemExit('no more ' + 'disk')",
    ],
    ids=["own excepthook", "sys.exit", "exit", "SystemExit"],
)
def test_peers_hear_why_a_script_ended(output_of, ending):
    script = f"""
if rank == 1:
    {ending}
try:
    dist.barrier()
except dist.DistBackendError as error:
    print(error.ranks, "no more disk" in str(error))
"""
    assert output_of(TWO_RANKS + script) == ["[1] True"]


def test_an_exit_that_is_caught_is_no_failure(output_of):
    script = """
try:
    sys.exit("only a drill")
except SystemExit as caught:
    assert caught.code == "only a drill"
dist.barrier()
os.write(1, b"alive\\n")
"""
    assert output_of(TWO_RANKS + script) == ["alive"] * 2


def test_exit_waits_for_a_late_peer_and_then_for_the_callbacks(output_of):
    script = """
x = torch.ones(2_000_000)
time.sleep(6 * (rank == 0))  # Longer than a failing rank would wait.
future = dist.all_reduce(x, async_op=True).get_future()
future.then(lambda _: (time.sleep(0.5), os.write(1, f"{rank} {x.max().item()}\\n".encode())))
"""
    assert output_of(TWO_RANKS + script) == ["0 2.0", "1 2.0"]
