"""A rank that dies says why: on stderr, to its peers, in its report and to torchrun."""

import ctypes
import faulthandler
import gc
import json
import mmap
import os
import resource
import shutil
import signal
import socket
import stat
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

from mishaps import die, expect, mark, wait_until
from ranks import check_sum
from ucc_safe import PeerError
from ucc_safe.explain import explain

FATAL = [signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT]


@pytest.fixture(autouse=True)
def no_core_files():
    limits = resource.getrlimit(resource.RLIMIT_CORE)
    resource.setrlimit(resource.RLIMIT_CORE, (0, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_CORE, limits)


def read_null():
    ctypes.string_at(0)


def read_past_the_end_of_a_file():
    fd = os.memfd_create("short")
    os.ftruncate(fd, 4096)
    view = mmap.mmap(fd, 4096)
    os.ftruncate(fd, 0)
    view[0]


def overflow_the_stack():
    gc.disable()
    resource.setrlimit(resource.RLIMIT_STACK, (1 << 20, 1 << 20))
    nested = ()
    for _ in range(200_000):
        nested = (nested,)
    hash(nested)


def read_null_on_a_thread():
    threading.Thread(target=read_null).start()
    time.sleep(30)


@pytest.fixture
def crash(run, tmp_path):
    """Rank 1 of 2 calls `cause`. Returns its exit status, its output and rank 0's error."""

    def crash(cause, *, before=None, env=None, engine=None):
        def victim(me):
            before and before()
            me.init()
            dist.broadcast(torch.full((7,), 8675309.0), 0)
            me.meet()
            cause(me)

        def body(me):
            faulthandler.disable()  # pytest's
            os.environ["TORCHELASTIC_ERROR_FILE"] = str(tmp_path / f"error{me.rank}.json")
            if me.rank == 0:
                me.init()
                dist.broadcast(torch.full((7,), 8675309.0), 0)
                me.meet()
                return expect(me, PeerError, [1])
            # In a child, so that its exit status can be read.
            if (pid := os.fork()) == 0:
                victim(me)
                os._exit(0)
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

        env = {"UCC_SAFE_REPORT_DIR": str(tmp_path / "reports")} | (env or {})
        outcome = run(body, 2, init=False, env=env, engine=engine, limit=40)
        return outcome.values[1], outcome.outputs[1], outcome.values[0]

    return crash


def by_calling(function):
    return lambda me: (mark(me), function())


@pytest.mark.parametrize("number", FATAL, ids=lambda number: number.name)
def test_fatal_signal(crash, tmp_path, number):
    def doomed_step(me):
        mark(me)
        signal.raise_signal(number)

    status, output, heard = crash(doomed_step)
    assert status == -number
    assert f"rank 1 ({socket.gethostname()}, pid " in output
    assert "broadcast" in output.partition("Last calls:")[2]
    summary = json.loads((tmp_path / "error1.json").read_text())["message"]
    for text in (output, heard, summary["extraInfo"]["py_callstack"]):
        assert number.name in text and "doomed_step" in text


@pytest.mark.parametrize(
    ("cause", "number", "place"),
    [
        (read_null, signal.SIGSEGV, "read_null"),
        (read_null_on_a_thread, signal.SIGSEGV, "read_null\n"),
        (overflow_the_stack, signal.SIGSEGV, "overflow_the_stack"),
        (read_past_the_end_of_a_file, signal.SIGBUS, "read_past_the_end"),
    ],
    ids=["null", "thread", "stack", "bus"],
)
def test_real_fault(crash, cause, number, place):
    status, output, heard = crash(by_calling(cause))
    assert status == -number
    assert output.count("died of") == 1
    assert place in output and place in heard


def test_no_engine_takes_the_handlers_over(crash, engine):
    status, output, heard = crash(by_calling(read_null), engine=engine)
    assert status == -signal.SIGSEGV
    assert output.startswith("[ucc_safe rank 1] fatal") and "SIGSEGV" in heard


def test_reports_are_private_whole_and_explained(crash, tmp_path):
    crash(by_calling(read_null))
    paths = sorted((tmp_path / "reports").iterdir())
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o600, 0o600]
    assert not any("8675309" in path.read_text() for path in paths)
    survivor, victim = (json.loads(path.read_text()) for path in paths)
    assert (victim["version"], victim["rank"], victim["failure"]["kind"]) == (1, 1, "signal")
    assert (survivor["failure"]["kind"], survivor["failure"]["ranks"]) == ("PeerError", [1])
    assert [call["finished"] for call in survivor["calls"]] == [True, False]
    explanation = explain([tmp_path / "reports"])
    assert explanation.cause_found and "SIGSEGV" in explanation.text


def test_record_of_calls_is_a_bounded_ring(run, tmp_path):
    def body(me):
        for _ in range(500):
            check_sum()
        me.meet()
        if me.rank == 1:
            die(me)
        expect(me, PeerError, [1])

    run(body, 2, env={"UCC_SAFE_REPORT_DIR": str(tmp_path / "reports")}, dies=[1])
    (path,) = (tmp_path / "reports").iterdir()
    assert [call["number"] for call in json.loads(path.read_text())["calls"]] == [*range(470, 502)]


def test_exception_with_awkward_text(crash, tmp_path):
    def cause(me):
        mark(me)
        try:
            raise ValueError('"quotes" \\ \0 é 🙂 \udcff' + "x" * 1_000_000)
        except ValueError:
            sys.excepthook(*sys.exc_info())

    _, _, heard = crash(cause)
    summary = json.loads((tmp_path / "error1.json").read_text(encoding="ascii"))["message"]
    assert '"quotes" \\ \\x00 é 🙂' in summary["message"]
    assert "é 🙂" in heard and len(heard) < 10_000


def test_unwritable_report_folder_costs_only_a_warning(crash, tmp_path):
    (tmp_path / "file").touch()
    env = {"UCC_SAFE_REPORT_DIR": str(tmp_path / "file" / "reports")}
    status, output, heard = crash(by_calling(read_null), env=env)
    assert status == -signal.SIGSEGV and "SIGSEGV" in heard
    assert output.count("cannot write reports") == 1


@pytest.mark.parametrize("first", ["faulthandler", "ucc_safe"])
def test_faulthandler_keeps_working(crash, first):
    def cause(me):
        faulthandler.enable()
        mark(me)
        read_null()

    status, output, heard = crash(
        cause, before=faulthandler.enable if first != "ucc_safe" else None
    )
    assert status == -signal.SIGSEGV
    assert output.count("Fatal Python error: Segmentation fault") == 1
    assert output.count("died of SIGSEGV") == 1 and "SIGSEGV" in heard


def test_signal_that_the_program_handles_is_no_crash(run):
    def body(me):
        faulthandler.disable()
        seen = []
        for number in FATAL:
            signal.signal(number, lambda number, _: seen.append(number))
        me.init()
        for number in FATAL[:-1]:
            signal.raise_signal(number)
        wait_until(lambda: len(seen) == 4)
        time.sleep(0.3)
        check_sum()

    assert run(body, 2, init=False).outputs == ["", ""]


def test_handlers_can_be_turned_off(crash, tmp_path):
    status, output, heard = crash(by_calling(read_null), env={"UCC_SAFE_CRASH_HANDLERS": "off"})
    assert (status, output) == (-signal.SIGSEGV, "")
    assert "died without a word" in heard
    assert not (tmp_path / "error1.json").exists()


@pytest.mark.parametrize("default_group", ["ucc_safe", "gloo"])
def test_with_handlers_off_no_signal_is_taken(run, default_group):
    def handlers():
        actions = {number: ctypes.create_string_buffer(256) for number in signal.valid_signals()}
        for number, action in actions.items():
            ctypes.CDLL(None).sigaction(number, None, action)
        return {number: action.raw[:8] for number, action in actions.items()}

    def body(me):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        faulthandler.register(signal.SIGRTMAX - 1)  # The signal that we would borrow first.
        before = handlers()
        store = dist.FileStore(str(me.folder / "store"), -1)
        dist.init_process_group(default_group, store=store, rank=me.rank, world_size=me.size)
        check_sum(dist.new_group(backend="ucc_safe"))
        assert handlers() == before

    run(body, env={"UCC_SAFE_CRASH_HANDLERS": "0", "GLOO_SOCKET_IFNAME": "lo"}, init=False)


@pytest.fixture
def jpype():
    if not shutil.which("java"):
        pytest.skip("needs java")
    return pytest.importorskip("jpype")


def start_jvm(jpype, folder):
    os.chdir(folder)  # For its own crash log.
    # This leaves a signal stack that is too small for the JVM's handler.
    faulthandler.enable()
    faulthandler.disable()
    jpype.startJVM("-Xmx64m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData")


def use_segfaults_on_purpose(jpype):
    """A JVM finds null pointers by letting the read fault."""
    for _ in range(200):
        with pytest.raises(jpype.JClass("java.lang.NullPointerException")):
            jpype.JClass("java.lang.StringBuilder")().insert(0, jpype.JArray(jpype.JChar) @ None)


@pytest.mark.parametrize("first", ["jvm", "ucc_safe"])
def test_jvm_lives_and_a_true_crash_is_still_reported(crash, jpype, tmp_path, first):
    def cause(me):
        if first != "jvm":
            start_jvm(jpype, tmp_path)
        use_segfaults_on_purpose(jpype)
        time.sleep(0.3)
        print("the JVM lives")
        mark(me)
        read_null()

    before = (lambda: start_jvm(jpype, tmp_path)) if first == "jvm" else None
    status, output, heard = crash(cause, before=before)
    assert output.startswith("the JVM lives"), output
    # A JVM that came first takes the fault for its own, and aborts.
    assert status in (-signal.SIGSEGV, -signal.SIGABRT)
    assert output.count("died of SIG") == 1
    assert "read_null" in heard


SCRIPT = """
import ctypes, os, torch, torch.distributed as dist, ucc_safe

def forward():
    if os.environ["CAUSE"] == "SIGSEGV":
        ctypes.string_at(0)
    raise RuntimeError("expected Float")

dist.init_process_group("ucc_safe")
dist.barrier()
if dist.get_rank() == 1:
    forward()
dist.all_reduce(torch.ones(1))
"""


@pytest.mark.parametrize("cause", ["SIGSEGV", "expected Float"])
def test_torchrun_shows_the_true_first_failure(tmp_path, cause):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr=127.0.0.1", "--nproc-per-node=2", str(tmp_path / "train.py")]
    ended = subprocess.run(
        command, env=os.environ | {"CAUSE": cause}, capture_output=True, text=True, timeout=120
    )
    root_cause = ended.stderr.partition("Root Cause")[2]
    assert ended.returncode == 1
    assert "(local_rank: 1)" in root_cause, ended.stderr
    assert cause in root_cause and "in forward" in root_cause
