"""`ucc-safe explain` on logs of jobs that ran without ucc_safe. All are model-written."""

import json
import re

import pytest

from ucc_safe.explain import explain

LOST = "RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer [{}]:8918"
TORCH = "/env/lib/python3.12/site-packages/torch"
UNKNOWN = "The cause cannot be told"


def traceback(message, prefix="", files=("train.py",), function="step"):
    frames = [f'  File "{file}", line 3, in {function}\n    call()' for file in files]
    text = "\n".join(["Traceback (most recent call last):", *frames, message])
    return "".join(f"{prefix}{line}\n" for line in text.split("\n"))


def uncaught(rank, message, **options):
    return traceback(message, f"[rank{rank}]: ", **options)


def watchdog(rank, number=7, call="ALLREDUCE", count=4, group="0", group_rank=None):
    start, own = f"[rank{rank}]:[E101 10:00:00.1 ProcessGroupNCCL.cpp:1]", group_rank or rank
    return (
        f"{start} [Rank {own}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum="
        f"{number}, OpType={call}, NumelIn={count}, NumelOut=4, Timeout(ms)=9) ran for 10 ms\n"
        f"{start} [PG ID 1 PG GUID {group} Rank {own}] PG status: last enqueued work: {number}, "
        f"last completed work: {number - 1}\n"
    )


def dump_signal(rank, made, done):
    return (
        f"[rank{rank}]:[E101 10:00:00.1 ProcessGroupNCCL.cpp:1] [PG ID 0 PG GUID 0(default_pg) "
        f"Rank {rank}] Received a dump signal due to a collective timeout from rank 0. Last "
        f"enqueued NCCL work: {made}, last completed NCCL work: {done}.\n"
    )


def failed(code, local_rank, torchrun=50):
    return (
        f"E0101 10:00:01.0 {torchrun} torch/distributed/elastic/multiprocessing/api.py:1] failed "
        f"(exitcode: {code}) local_rank: {local_rank} (pid: {torchrun + 1 + local_rank})\n"
    )


def summary(rank, code):
    return (
        f"Root Cause (first observed failure):\n[0]:\n  host      : n2\n  rank      : {rank} "
        f"(local_rank: {rank % 4})\n  exitcode  : {code} (pid: 77)\n"
    )


CHECKPOINT = "torch.distributed.checkpoint.api.CheckpointException: CheckpointException ranks:"
WORLD = "world size 4\n"
STALL = (
    '[ucc_safe rank {}] warning: barrier (call 2) of group "g" has waited 9 s: rank {} is late\n'
)
TIME_LIMIT = (
    "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-02T03:04:05 DUE TO TIME LIMIT\n"
)
PROGRESS = "step 10 loss 1.5\nstep 20 loss 1.4\n"

# The log, the start of the headline, and what else the verdict must say.
CASES = {
    "silent rank": (WORLD + "".join(map(watchdog, (0, 1, 3))), "Rank 2 kept", "call 7: ALLREDUCE"),
    "excerpt": (watchdog(1) + watchdog(2), UNKNOWN, ""),
    "one host of many": ("world size 16\n" + watchdog(0) + watchdog(1), UNKNOWN, ""),
    "all in one call": (WORLD + "".join(map(watchdog, range(4))), UNKNOWN, ""),
    "other size": (watchdog(0) + watchdog(1, count=5) + watchdog(2), "Rank 1 made a", "size 5"),
    "other number": (watchdog(0) + watchdog(1, 6) + watchdog(2), "Rank 1 made a", "call 6"),
    "uneven all-to-all": (
        "".join(watchdog(r, 7, "ALLTOALL", r // 2) for r in range(3)),
        UNKNOWN,
        "",
    ),
    "other group": (watchdog(0) + watchdog(1) + watchdog(2, 8, group="3"), UNKNOWN, ""),
    "chain of groups": (
        WORLD + watchdog(0) + watchdog(1) + watchdog(2, 40, group="3", group_rank="0"),
        "Rank 3 kept",
        "call 40",
    ),
    "dump signal": (
        watchdog(0) + dump_signal(1, 7, 6) + dump_signal(2, 6, 6),
        "Rank 2 kept",
        "rank 2 last made call 6",
    ),
    "watchdog without prefixes": (
        WORLD + re.sub(r"\[rank\d\]:", "", "".join(map(watchdog, (0, 1, 3)))),
        "Rank 2 kept",
        "ALLREDUCE",
    ),
    "monitored barrier": (
        uncaught(0, "RuntimeError: [Rank 0]: Ranks 1, 3 failed to pass monitoredBarrier in 9 ms"),
        "Ranks 1 and 3 failed",
        "monitoredBarrier",
    ),
    "stalls, then the time limit": (
        STALL.format(0, 1) + STALL.format(1, 2) + TIME_LIMIT,
        "Rank 2 kept",
        "has waited",
    ),
    "a stall that ended": (STALL.format(0, 1) + PROGRESS + TIME_LIMIT, "The job was", "TIME LIMIT"),
    "checkpoint": (
        "".join(
            uncaught(rank, f"{CHECKPOINT}dict_keys([2])")
            + uncaught(rank, "OSError: quota").replace("last):", "last): (RANK 2)")
            for rank in (2, 0, 1)
        ),
        "Rank 2 failed first",
        "OSError: quota",
    ),
    "the user's frames": (
        uncaught(1, "ValueError: x", files=["main.py", "model.py", *[f"{TORCH}/nn.py"] * 60]),
        "Rank 1 failed first",
        'at File "model.py"',
    ),
    "one bug on all ranks": (
        uncaught(1, "KeyError: 1") + uncaught(0, "KeyError: 1"),
        "Ranks 0 and 1 failed in the same way",
        "KeyError",
    ),
    "backtrace without its head": (
        "[1,2]:[n3:811] [21] python[0x40069e]\n[1,2]:[n3:811] *** End of error message ***\n",
        "Rank 2 (n3, pid 811) failed",
        "End of error",
    ),
    "backtrace without either end": ("[1,2]:[n3:811] [21] python[0x40069e]\n", UNKNOWN, ""),
    "Open MPI's handler": (
        "[1,5]<stderr>:[n3:811] Signal: Bus error (7)\n",
        "Rank 5 (n3, pid 811) failed",
        "SIGBUS",
    ),
    "UCX, then MPI": (
        "[1700000000.123456] [n4:90:0]   ib_md.c:1  UCX  ERROR ibv_reg_mr failed: no memory\n"
        + traceback("mpi4py.MPI.Exception: MPI_ERR_OTHER: known error not in list"),
        "An unnamed rank (n4, pid 90) failed",
        "ibv_reg_mr failed",
    ),
    "NCCL's last error": (
        uncaught(1, "RuntimeError: NCCL error in: x.cpp\nLast error:\nDuplicate GPU detected"),
        "Rank 1 failed",
        "Duplicate GPU",
    ),
    "device-side assert": (
        "Loss.cu:2: thread: [1,0,0] Assertion `t < n` failed.\n"
        + uncaught(3, "RuntimeError: CUDA error: device-side assert triggered"),
        "Rank 3 failed",
        "t < n",
    ),
    "one lost host": (
        "n2:5:5 [0] NCCL INFO Bootstrap : Using ib0:10.0.0.2<0>\n"
        "n1:5:6 [0] net_ib.cc:1 NCCL WARN NET/IB : Got completion from peer 10.0.0.2<1>\n",
        "Host n2 was lost",
        "NET/IB",
    ),
    "two lost hosts": (
        uncaught(0, LOST.format("10.0.0.2")) + uncaught(1, LOST.format("10.0.0.3")),
        UNKNOWN,
        "",
    ),
    "node failure": (TIME_LIMIT + "srun: error: Node failure on n5\n", "Host n5 went down", ""),
    "out of memory under torchrun": (
        summary(6, -9) + "slurmstepd: error: Detected 1 oom_kill event in StepId=1.0.\n",
        "Rank 6 (n2, pid 77) failed",
        "oom_kill",
    ),
    "spawn": (
        traceback("torch.multiprocessing.spawn.ProcessRaisedException: ", function="<module>")
        + "\n-- Process 1 terminated with the following error:\n"
        + traceback("KeyError: 'x'"),
        "Rank 1 failed first",
        "KeyError: 'x'",
    ),
    "DeepSpeed under pdsh": (
        "gpu-2: [ERROR] [launch.py:1] ['a.py', '--local_rank=7'] exits with return code = -11\n",
        "An unnamed rank (gpu-2) failed",
        "SIGSEGV",
    ),
    "Ray": (
        "(Trainer pid=1) - (ip=10.0.0.9, pid=40) world_rank=5, local_rank=1\n"
        + traceback("KeyError: 'x'", "(Worker pid=40, ip=10.0.0.9) "),
        "Rank 5 (10.0.0.9, pid 40) failed",
        "KeyError",
    ),
    "a JVM's abort": (
        "#  SIGSEGV (0xb) at pc=0x7f00, pid=77, tid=78\n" + summary(6, -6),
        "Rank 6 (n2, pid 77) failed",
        "SIGSEGV",
    ),
    "a loader's worker": (
        uncaught(1, "KeyError: Caught KeyError in DataLoader worker process 0.")
        + uncaught(1, "KeyError: 'label'", files=["data.py"]).replace("Trace", "Original Trace"),
        "Rank 1 failed",
        "data.py",
    ),
    "quoted by torchrun": (
        summary(6, 1) + "  traceback : " + traceback("KeyError: 'x'", "  ").lstrip(),
        "Rank 6 (n2, pid 77) failed",
        "KeyError",
    ),
    "only the first attempt": (
        watchdog(0) + failed(-6, 0) + uncaught(1, "KeyError: 'later'") + failed(1, 1),
        UNKNOWN,
        "",
    ),
    "two hosts are no restart": (
        uncaught(0, LOST.format("10.0.0.2"))
        + failed(1, 0)
        + uncaught(5, "KeyError: 'x'")
        + failed(1, 1, torchrun=90),
        "Rank 5 failed",
        "KeyError",
    ),
    "interleaved without prefixes": (
        traceback("")[:-1] * 2 + f"RuntimeError\n{LOST.format('127.0.0.1')[12:]}\nKeyError: 'x'\n",
        "An unnamed rank failed",
        "KeyError: 'x'",
    ),
    "cut-off traceback": (uncaught(1, ""), UNKNOWN, ""),
    "killed by the shell": ("run.sh: line 3: 812 Killed   python a.py\n", "An unnamed", "SIGKILL"),
    "handled": (traceback("OSError: retry") + PROGRESS, "No failure found", ""),
    "stdout flushed after a crash": (
        traceback("OSError: fatal", function="<module>") + PROGRESS,
        "An unnamed rank failed",
        "OSError: fatal",
    ),
    "words like a signal": ("Built (Segmentation head).\n(Floating ops).\n", "No failure", ""),
    "metrics": ("MeanError: 0.12\nval.Error: 1.5, loss 2\nASYNC_ERROR_HANDLING=1\n", "No fail", ""),
    "a type like a host": (traceback("urllib3.exceptions.SSLError: x"), "An unnamed", "SSLError"),
    "a last retry": ("Retrying\n" + traceback("OSError: gone"), UNKNOWN, ""),
    "handled by the script": (
        traceback("OSError: flaky", function="<module>") + uncaught(1, "KeyError: 'x'"),
        "Rank 1 failed",
        "KeyError",
    ),
    "noise after a timeout": (watchdog(0) + watchdog(1) + traceback("EOFError: x"), UNKNOWN, ""),
    "many silent ranks": ("world size 8\n" + "".join(map(watchdog, range(5))), UNKNOWN, ""),
    "groups of an old torch": (
        (watchdog(0, group="1") + watchdog(1, group="1") + watchdog(2, 9, group="3")).replace(
            "ID 1 PG GUID ", ""
        ),
        UNKNOWN,
        "",
    ),
    "rich": (
        "╭─ Traceback (most recent call last) ─╮\n│ /x/a.py:30 in <module>   │\n╰─╯\nKeyError: 1\n",
        "An unnamed rank failed",
        'at File "/x/a.py", line 30',
    ),
    "bad arguments": (
        "a.py: error: unrecognized arguments: --x\n" + summary(6, 2),
        "Rank 6 (n2, pid 77) failed",
        "--x",
    ),
    "Intel MPI": (
        "".join(
            f"= RANK {rank} PID 5{rank} RUNNING AT n3\n= KILLED BY SIGNAL: {how}\n"
            for rank, how in enumerate(["9 (Killed)", "11 (Segmentation fault)"])
        ),
        "Rank 1 (n3, pid 51) failed",
        "SIGSEGV",
    ),
    "PALS": (
        "n1: rank 1 died from signal 15\nn2: rank 5 died from signal 11\n",
        "Rank 5 (n2) failed",
        "SIGSEGV",
    ),
    "MPI_Abort": ("MPI_ABORT was invoked on rank 3 in communicator", "Rank 3 failed", "MPI_ABORT"),
    **{
        line: (f"{PROGRESS}{line}\n", UNKNOWN, "")
        for line in ("Bus error", "Terminated", "worker exited with code 137", "CUDA out of memory")
    },
    **{
        message: (uncaught(0, f"RuntimeError: {message}"), UNKNOWN, "")
        for message in ("Application timeout caused pair closure", "Wait timeout")
    },
    "a summary that shows only SIGABRT": (summary(5, -6), UNKNOWN, "watchdog also aborts"),
    "a summary that shows only an exit code": (summary(5, 1), "Rank 5 ", "exit code 1"),
    "empty": ("", f"{UNKNOWN}: the log is empty", ""),
}


@pytest.mark.parametrize(("log", "start", "detail"), CASES.values(), ids=CASES)
def test_verdict(log, start, detail, tmp_path):
    (tmp_path / "job.log").write_text(log)
    explanation = explain([tmp_path])
    verdict = explanation.text.partition("\n\n")[0]
    assert verdict.startswith(start) and detail in verdict
    assert explanation.cause_found == verdict.partition("\n")[0].endswith(":")


def test_one_log_says_who_the_process_of_another_is(tmp_path):
    (tmp_path / "a.err").write_text("[n6:41:0:41] Caught signal 11 (Segmentation fault)\n")
    (tmp_path / "b.out").write_text("rank 2: host n5, pid 41\nrank 3: host n6, pid 41\n")
    record = json.loads(explain([tmp_path]).json)
    assert (record["ranks"], record["hosts"]) == ([3], ["n6"])


def test_repeated_ranges_of_tasks_are_expanded_once(tmp_path):
    lines = (f"srun: error: n1: tasks 0-{last}: Killed\n" for last in range(1, 3000))
    (tmp_path / "job.log").write_text("".join(lines))
    assert json.loads(explain([tmp_path]).json)["ranks"] == list(range(3000))
