"""`ucc-safe explain` on reports, on logs, and on real jobs. See also test_explain_*.py."""

import gzip
import html
import json
import os
import random
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from ucc_safe import cli
from ucc_safe.explain import InputError, explain, inputs, limits

SCREEN_LINES = 50
SAMPLES = Path(__file__).parents[1] / "fuzz" / "samples"
PLACE = "rank 2 (node7, pid 4411)"
CANNOT_FINISH = 'all_reduce (call 97) of group "default_pg" cannot finish:'
CLOSED = "RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer [127.0.0.1]:8918"
MISMATCH = """ranks disagree on call 812 of group "tp"
  rank 1:      all_reduce(sum) of 4321 x float32
  the other 3: all_reduce(sum) of 1234 x float32"""


def timeout(rank):
    return (
        f'all_reduce (call 5) of group "tp" reached its timeout after 2 s: rank {rank} did not '
        "make the call\n  its last call was 4"
    )


def write_report(folder, rank, kind, message, ranks, time=100, job="a" * 16, **changes):
    failure = {"kind": kind, "message": message, "ranks": ranks, "traceback": ""}
    report = {"version": 1, "job": job, "rank": rank, "world_size": 4, "host": "node7", "pid": 11}
    report |= {"time": time, "failure": failure, "calls": []} | changes
    path = folder / f"rank-{rank}-{job}.json"
    path.write_text(json.dumps(report))
    return path


def traceback(message, prefix=""):
    text = f'Traceback (most recent call last):\n  File "train.py", line 3, in step\n{message}'
    return "".join(f"{prefix}{line}\n" for line in text.split("\n"))


def uncaught(rank, message):
    return traceback(message, f"[rank{rank}]: ")


def text_of(*paths):
    return explain(paths).text


@pytest.fixture
def explain_log(tmp_path):
    def explain_log(log):
        (tmp_path / "job.log").write_bytes(log if isinstance(log, bytes) else log.encode())
        return text_of(tmp_path / "job.log")

    return explain_log


def test_blame_counts_before_clocks():
    assert text_of(SAMPLES / "reports").split("\n") == [
        "Rank 2 (node7, pid 4411) failed first:",
        "  RuntimeError: expected scalar type Float but found BFloat16 (model.py:88 in forward)",
        "",
        "Stack, innermost last:",
        '  File "model.py", line 88, in forward',
        "    return x @ self.weight",
        "",
        "Last calls:",
        '  call 96 of group "default_pg": all_reduce(sum) of 4 x float32',
        "",
        "These only followed:",
        "  rank 0: PeerError",
        "",
        "The reports are of job 00000000000000aa, which failed at 2025-12-25T05:20:00+00:00.",
        "No report from ranks 1 and 3. A killed, stuck or healthy rank leaves none.",
    ]


def test_blame_is_followed_to_a_rank_that_left_no_report(tmp_path):
    write_report(tmp_path, 0, "PeerError", f"{CANNOT_FINISH} rank 1 left the group", [1], time=1)
    write_report(tmp_path, 1, "PeerError", f"{CANNOT_FINISH} {PLACE} died without a word", [2])
    text = text_of(tmp_path)
    assert text.startswith(f"R{PLACE[1:]} failed first, as the other ranks saw it:\n  {PLACE} died")
    assert "ranks 0 and 1: PeerError" in text


def test_a_wrapped_peer_error_only_follows(tmp_path):
    write_report(tmp_path, 0, "exception", f"RuntimeError: {CANNOT_FINISH} {PLACE} died", [0], 1)
    write_report(tmp_path, 2, "signal", "SIGBUS (bus error)", [2])
    assert text_of(tmp_path).startswith(f"R{PLACE[1:]} failed first:\n  died of SIGBUS")


def test_an_error_that_all_ranks_report_is_traced_to_its_rank(tmp_path):
    message = f"{CANNOT_FINISH} it failed on rank 3: out of memory"
    for rank in range(4):
        write_report(tmp_path, rank, "Error", message, [3], time=rank)
    text = text_of(tmp_path)
    assert text.startswith("Rank 3") and "out of memory" in text and "Also failed" not in text


def test_a_chain_of_timeouts_ends_at_the_rank_that_waits_for_nobody(tmp_path):
    write_report(tmp_path, 0, "CollectiveTimeoutError", timeout(1), [1], time=1)
    write_report(tmp_path, 1, "CollectiveTimeoutError", timeout(2), [2])
    write_report(tmp_path, 2, "PeerError", f"{CANNOT_FINISH} rank 0 failed first with", [0])
    assert text_of(tmp_path).startswith("Rank 2 (node7, pid 11) kept the others waiting:")


def test_a_chain_that_breaks_off_is_in_doubt(tmp_path):
    message = f'{timeout(1)}\n  rank 1 last called barrier (call 1 of group "dp", unfinished)'
    write_report(tmp_path, 0, "CollectiveTimeoutError", message, [1])
    assert "may have waited for another" in text_of(tmp_path)


def test_circles_of_blame(tmp_path):
    for rank in (0, 1):
        write_report(tmp_path, rank, "CollectiveTimeoutError", timeout(1 - rank), [1 - rank])
    assert "deadlock: ranks 0 and 1 wait for each other" in text_of(tmp_path)
    for rank in (0, 1):
        write_report(tmp_path, rank, "PeerError", "it has been silent for 60 s", [1 - rank])
    assert text_of(tmp_path).startswith("The cause cannot be told: ranks 0 and 1 blame each other")


def test_failures_that_the_cause_does_not_explain_are_listed(tmp_path):
    write_report(tmp_path, 0, "PeerError", f"{CANNOT_FINISH} {PLACE} failed first with", [2])
    write_report(tmp_path, 1, "exception", "KeyError: 'x'", [1], time=1)
    write_report(tmp_path, 2, "exception", "ValueError: y", [2])
    text = text_of(tmp_path)
    assert text.startswith("Rank 2 ") and "Also failed:\n  rank 1: KeyError: 'x'" in text


def test_reports_of_stalls_blame_the_end_of_the_chain(tmp_path):
    for rank in (0, 1):
        message = f'barrier (call 5) of group "g" has waited 9 s: rank {rank + 1} did not make it'
        write_report(tmp_path, rank, "stall", message, [rank + 1])
    assert text_of(tmp_path).startswith("Rank 2 kept the others waiting:")


def test_a_report_of_a_checkpoint_names_the_rank_that_could_not_write(tmp_path):
    message = "CheckpointException: CheckpointException ranks:dict_keys([2])"
    inner = traceback("OSError: disk full").replace("last):", "last): (RANK 2)")
    failure = {"kind": "exception", "message": message, "ranks": [0]}
    failure["traceback"] = traceback(message) + inner
    for rank, start in [(0, "Rank 2 failed first, as"), (2, "Rank 2 (node7, pid 11) failed")]:
        write_report(tmp_path, rank, "", "", [], failure=failure)
        text = text_of(tmp_path)
        assert text.startswith(start) and "OSError: disk full" in text


def test_json(tmp_path, capsys):
    assert cli.main(["explain", "--json", str(SAMPLES / "reports")]) == 0
    assert json.loads(capsys.readouterr().out) == {
        "version": 1,
        "outcome": "cause",
        "kind": "exception",
        "ranks": [2],
        "hosts": ["node7"],
        "cause": "RuntimeError: expected scalar type Float but found BFloat16 "
        "(model.py:88 in forward)",
        "doubt": None,
        "job": "00000000000000aa",
        "date": "2025-12-25T05:20:00+00:00",
    }
    cancelled = json.loads(explain([SAMPLES / "logs" / "srun-cancelled.txt"]).json)
    assert (cancelled["kind"], cancelled["ranks"], cancelled["hosts"]) == ("cancelled", [], [])
    (tmp_path / "empty.log").write_text("\n")
    assert cli.main(["explain", "--json", str(tmp_path)]) == 1
    empty = json.loads(capsys.readouterr().out)
    assert (empty["outcome"], empty["doubt"]) == ("unknown", "the log is empty")


def test_the_latest_job_is_explained(tmp_path):
    write_report(tmp_path, 0, "exception", "KeyError: 'old'", [0], time=1, job="f" * 16)
    write_report(tmp_path, 0, "MismatchError", MISMATCH, [1])
    text = text_of(tmp_path)
    assert text.startswith("Rank 1 made a call that does not match:") and "old" not in text
    assert f"job {'a' * 16}, which failed at 1970-01-01T00:01:40" in text and "of 2 jobs" in text


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda text: text[:60], "cut off"),
        (lambda text: "[" * 100_000, "cut off"),
        (lambda text: text.replace('"rank": 1', '"rank": 9'), "it names a rank outside"),
        (lambda text: text.replace('"time": 100', '"time": NaN'), '"time" is missing'),
        (lambda text: text + " " * limits.MAX_REPORT_BYTES, "larger than 4 MiB"),
    ],
)
def test_a_damaged_report_is_named_and_the_rest_are_used(damage, reason, tmp_path):
    write_report(tmp_path, 0, "exception", "KeyError: 'x'", [0])
    path = write_report(tmp_path, 1, "exception", "KeyError: 'y'", [1])
    path.write_text(damage(path.read_text()))
    text = text_of(tmp_path)
    assert text.startswith("Rank 0 ") and f"Skipped {path}: {reason}" in text
    assert "No report from ranks 2 and 3" in text


@pytest.mark.parametrize(
    ("name", "start", "detail"),
    [
        ("torchrun-exception", "Rank 1 (localhost, pid 6672) failed", "line 9, in forward"),
        ("torchrun-killed", "Rank 1 (localhost, pid 6971) failed", "died of SIGKILL"),
        ("torchrun-abort", "Rank 0 (localhost, pid 7951) failed", "collective mismatch"),
        ("torchrun-tee-segfault", "Rank 1 (localhost, pid 7259) failed", "519 in string_at"),
        ("torchrun-stuck", "Rank 1 (localhost, pid 7927) kept the others", "Timed out waiting"),
        ("openmpi-exception", "Rank 1 failed", "ranks 0 and 2: lost the connection"),
        ("openmpi-killed", "Rank 1 (node1, pid 7465) failed", "died of SIGKILL"),
        ("mpich-segfault", "An unnamed rank failed first", "SIGSEGV"),
        ("srun-exception", "Rank 1 (node1) failed", "to have the same dtype"),
        ("srun-killed", "Rank 1 (node1) failed", "died of SIGKILL"),
        ("srun-cancelled", "The job was stopped from outside", "CANCELLED AT"),
        ("ucc_safe-segfault", "Rank 1 (node7, pid 4411) failed", "Last calls:\n  call 96"),
    ],
)
def test_sample_logs_however_they_were_saved(name, start, detail, explain_log, monkeypatch):
    log = (SAMPLES / "logs" / f"{name}.txt").read_text()
    text = explain_log(log)
    assert text.startswith(start) and detail in text and "Also failed" not in text
    width = 90
    for pasted in [
        log.replace("\n", " "),
        re.sub(r"\s+", " ", log),
        re.sub(f"(.{{{width}}})(?=.)", "\\1\n", log),
        html.escape(log),
        "| run | log |\n| - | - |\n| 1 | " + log.replace("\n", "<br>") + " |\n",
        *(
            "".join(f"{form(line)}\n" for line in log.splitlines())
            for form in ("| {} |".format, "> {}".format, lambda line: json.dumps({"log": line}))
        ),
    ]:
        assert explain_log(pasted).partition("\n")[0] == text.partition("\n")[0]
    monkeypatch.setattr(inputs, "CHUNK_SIZE", 1001)
    for variant in [
        log.replace("\n", "\r\n"),
        log.replace(" ", "\xa0"),
        log.encode("utf-16"),
        log.encode("utf-8-sig"),
        gzip.compress(log.encode()),
        b"\xff\x00\x80 step\n" * 500 + log.encode(),
        "".join(f"\x1b[31m{line}\x1b[0m\n" for line in log.splitlines()),
    ]:
        assert explain_log(variant) == text


@pytest.mark.parametrize(
    "prefix", ["", " 3: ", "[3] ", "[1,3]<stderr>:", "[default3]:", "2026-01-02T03:04:05.6Z "]
)
@pytest.mark.parametrize(
    ("error", "start", "detail"),
    [
        (f"MismatchError: {MISMATCH}", "Rank 1 made a call", "the other 3: all_reduce"),
        (
            "CollectiveTimeoutError: deadlock: ranks 1 and 2 wait for each other",
            "Ranks 1 and 2",
            "each",
        ),
        (
            'Error: all_reduce (call 1) of group "g" is refused: rank 2 brought a',
            "Rank 2 ",
            "brought",
        ),
        ("MismatchError: the model differs on rank 2", "Rank 2 failed first", "model"),
        (f"CollectiveTimeoutError: {timeout(2)}", "Rank 2 kept", "its last call was 4"),
        (
            f"PeerError: {CANNOT_FINISH} {PLACE} failed first with\n  KeyError: 'x'",
            "Rank 2 (node7, pid 4411) failed first",
            "KeyError: 'x'",
        ),
    ],
)
def test_our_errors_in_logs(prefix, error, start, detail, explain_log):
    for torch_prefix in ["[rank3]: ", ""]:
        text = explain_log(traceback(f"ucc_safe.{error}", prefix + torch_prefix))
        assert text.startswith(start) and detail in text


@pytest.mark.parametrize("who", ["it", "the engine", "nccl"])
def test_an_error_that_all_ranks_repeat_is_traced_to_its_rank(who, explain_log):
    error = f"ucc_safe.Error: {CANNOT_FINISH} {who} failed on rank 3: out of memory"
    text = explain_log("".join(uncaught(rank, error) for rank in range(4)))
    assert text.startswith("Rank 3") and "out of memory" in text and "Also failed" not in text


@pytest.mark.parametrize(
    "error",
    [
        'RuntimeError: ranks disagree on a message with tag 0 in group "pp"\n'
        "  rank 1: send of 2 x float32\n  rank 2: recv of 3 x float32",
        'ucc_safe.MismatchError: ranks disagree on call 2 of group "tp"\n'
        "  all_to_all: rank 1 sends 2 x float32 to rank 2, which expects 3",
    ],
)
def test_a_mismatch_of_a_pair_blames_both_ends(error, explain_log):
    assert explain_log(uncaught(0, error)).startswith("Ranks 1 and 2")


def test_a_mismatch_of_several_pairs_blames_the_rank_that_is_in_all(explain_log):
    error = 'ucc_safe.MismatchError: ranks disagree on call 2 of group "tp"' + "".join(
        f"\n  all_to_all: rank 1 sends 2 x float32 to rank {rank}, which expects 3"
        for rank in (0, 2, 3)
    )
    assert explain_log(uncaught(0, error)).startswith("Rank 1 ")


def test_ranks_are_read_from_the_prefixes_that_follow_a_shrink(explain_log):
    log = traceback("KeyError: 'boom'", "[rank1]: [rank2]: ")
    assert explain_log(log).startswith("Rank 1 failed first:\n  KeyError: 'boom'")


def test_the_exception_behind_a_barrier_in_finally_is_shown(explain_log, tmp_path):
    error = f"ucc_safe.MismatchError: {MISMATCH}"
    link = "\nDuring handling of the above exception, another exception occurred:\n\n"
    chain = traceback("KeyError: 'x'") + link + traceback(error)
    log = uncaught(0, error) + "".join(f"[rank1]: {line}" for line in chain.splitlines(True))
    failure = {"kind": "MismatchError", "message": MISMATCH, "ranks": [1], "traceback": chain}
    report = write_report(tmp_path, 1, "", "", [], failure=failure)
    for text in (explain_log(log), text_of(report)):
        assert re.match(r"Rank 1 (\(.*\) )?made a call", text)
        assert "Rank 1 was handling KeyError" in text


@pytest.mark.parametrize(
    ("output", "clue"),
    [
        (traceback("KeyError: 'x'", "2: "), "Rank 2 had printed KeyError: 'x'"),
        ("srun: error: node7: task 2: Exited with exit code 3\n", "Rank 2 exited with exit code 3"),
    ],
)
def test_what_is_known_of_a_rank_that_left_is_shown(output, clue, explain_log):
    error = f"ucc_safe.PeerError: {CANNOT_FINISH} {PLACE} left the group after call 96"
    assert clue in explain_log(output + uncaught(0, error))


def test_a_restart_by_torchrun_is_pointed_out(explain_log):
    log = (SAMPLES / "logs" / "torchrun-killed.txt").read_text()
    failed = "E1225 05:47:30.1 6967 api.py:1002] failed (exitcode: 1) local_rank: 1 (pid: 7)\n"
    first_attempt = uncaught(1, "KeyError: 'x'") + failed
    assert "restarted" in explain_log(first_attempt + log) and "restarted" not in explain_log(log)


def test_tracebacks_interleaved_line_by_line_and_after_a_progress_bar(explain_log):
    pairs = zip(*(uncaught(*e).splitlines(True) for e in [(0, CLOSED), (1, "Boom")]), strict=True)
    text = explain_log(" 1%|#\r 2%|##" + "".join(map("".join, pairs)))
    assert text.startswith("Rank 1 failed first:\n  Boom\n")


def test_harmless_tracebacks_are_not_the_cause(explain_log):
    ignored = "Exception ignored in: <function __del__>\n" + traceback("OSError: closed")
    assert explain_log(ignored) == "No failure found.\n\nThe job went on after OSError: closed"
    log = traceback("OSError: retrying") + uncaught(1, "ValueError: real")
    assert explain_log(log).startswith("Rank 1 failed first:\n  ValueError: real")


def test_chained_exceptions(explain_log):
    link = "\n[rank0]: During handling of the above exception, another exception occurred:\n\n"
    log = uncaught(0, "KeyError: 'handled'") + link + uncaught(0, "ValueError: last")
    assert explain_log(log).startswith("Rank 0 failed first:\n  ValueError: last")
    log = uncaught(0, CLOSED) + link + uncaught(0, "ValueError: cleanup") + uncaught(1, "Boom")
    assert explain_log(log).startswith("Rank 1 failed first:\n  Boom")


def test_the_nccl_watchdog_only_follows(explain_log):
    watchdog = "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=5) ran for"
    log = (
        f"[rank0]:[E1225 05:47:39.033 ProcessGroupNCCL.cpp:632] {watchdog}\n"
        f"  what():  Process group watchdog thread terminated with exception: {watchdog}\n"
        "srun: error: node1: task 0: Aborted (core dumped)\n"
    )
    assert explain_log(log).startswith("The cause cannot be told")
    text = explain_log(log + uncaught(1, "torch.OutOfMemoryError: CUDA out of memory."))
    assert text.startswith("Rank 1 failed first") and "Also failed" not in text


def test_deaths_after_the_time_limit_only_follow(explain_log):
    text = explain_log(
        "slurmstepd: error: *** JOB 7 ON node1 CANCELLED AT 2026-01-02T03:04:05 DUE TO TIME LIMIT "
        "***\n" + uncaught(0, f"ucc_safe.PeerError: {CANNOT_FINISH} {PLACE} died without a word")
    )
    assert text.startswith("The job was stopped from outside") and "TIME LIMIT" in text


def test_srun_tasks_are_not_ranks_with_torchrun_inside(explain_log):
    log = (SAMPLES / "logs" / "torchrun-killed.txt").read_text()
    log = "".join(f"5: {line}\n" for line in log.splitlines())
    text = explain_log(log + "srun: error: node1: task 5: Exited with exit code 1\n")
    assert text.startswith("Rank 1 ") and "5" not in text


def test_an_underlined_source_line_is_not_taken_for_a_wrapped_one(explain_log):
    source = "loss = model(batch['input_ids'], attention_mask=batch['attention_mask'], labels=y)"
    log = traceback(f"    {source}\n    {'^' * len(source)}\nKeyError: 'x'")
    assert explain_log(log).startswith("An unnamed rank failed first:\n  KeyError: 'x'")


def test_a_report_keeps_its_lines_of_equal_length_apart(tmp_path):
    message = MISMATCH.replace("all_reduce", "a_call_with_a_long_name" * 2)
    write_report(tmp_path, 0, "MismatchError", message, [1])
    assert "float32\n    the other 3:" in text_of(tmp_path)


@pytest.mark.parametrize(("first", "ending"), [({}, "  \n"), ({"entries": [1]}, "\n")])
def test_json_lines_with_trailing_spaces_or_a_key_of_a_dump(first, ending, explain_log):
    records = [first, *({"log": line} for line in uncaught(1, "KeyError: 'x'").splitlines())]
    text = explain_log("".join(json.dumps(record) + ending for record in records))
    assert text.startswith("Rank 1 failed first:\n  KeyError: 'x'\n")


def test_an_endless_html_entity_is_left_alone(explain_log):
    assert explain_log(f"&lt; &#{'1' * 5000};\n" + uncaught(1, "Boom")).startswith("Rank 1 failed")


def test_a_cut_off_gzip_file_is_read_as_far_as_it_goes(explain_log):
    text = explain_log(gzip.compress(uncaught(1, "Boom").encode())[:-6])
    assert text.startswith("Rank 1 failed first") and "is cut off or damaged" in text


def test_a_thousand_ranks_fit_one_screen(explain_log):
    text = explain_log("".join(uncaught(rank, f"KeyError: {rank}") for rank in range(1000)))
    assert text.startswith("Rank 0 failed first") and text.count("\n") < 20


def test_a_report_cannot_act_on_the_terminal(tmp_path):
    write_report(tmp_path, 0, "exception", "\x1b[35mKeyError\x1b[0m: \x1b]0;title\x07", [0])
    assert "\n  KeyError: ?]0;title?\n" in text_of(tmp_path)


def test_a_closed_pipe_is_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        command = [sys.executable, "-m", "ucc_safe", "explain", SAMPLES / "reports"]
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, timeout=60)
    assert (done.returncode, done.stderr) == (141, b"")


def test_refusals(tmp_path, capsys):
    def refusal(path):
        assert cli.main(["explain", str(path)]) == 2
        return capsys.readouterr().err

    assert "no such file" in refusal(tmp_path / "absent")
    assert "no rank-*.json" in refusal(tmp_path)
    with open(tmp_path / "huge.log", "wb") as huge:
        huge.truncate(limits.MAX_LOG_BYTES + 1)
    assert "past the limit of 4 GiB" in refusal(huge.name)
    (tmp_path / "wide.log").write_text("srun: error: n1: tasks 0-999999999: Killed\n")
    assert "more than 100,000 processes" in refusal(tmp_path / "wide.log")
    assert "a?]0;b" in refusal(tmp_path / "a\x1b]0;b")
    assert "reads version 1: upgrade" in refusal(write_report(tmp_path, 0, "", "", [], version=2))


def test_mangled_samples_give_one_printable_screen_or_a_refusal(tmp_path):
    rng = random.Random(0)
    samples = sorted(SAMPLES.glob("*/*"))
    for _ in range(500):
        sample = rng.choice(samples)
        data = bytearray(sample.read_bytes())
        for _ in range(rng.randrange(1, 5)):
            at, other = rng.randrange(len(data) + 1), rng.choice(samples).read_bytes()
            piece = rng.choice([rng.randbytes(2), other[rng.randrange(len(other)) :][:400]])
            data[at : at + rng.randrange(20)] = piece
        (tmp_path / sample.name).write_bytes(data)
        try:
            screen = text_of(tmp_path / sample.name).split("\n")
        except InputError as error:
            assert sample.name in str(error)
        else:
            assert len(screen) <= SCREEN_LINES and all(line.isprintable() for line in screen)


JOB = """
import sys, torch, torch.distributed as dist
dist.init_process_group(sys.argv[1])
dist.barrier()
if dist.get_rank() == 1:
    raise KeyError("the true cause")
dist.all_reduce(torch.ones(4))
"""


@pytest.mark.parametrize("backend", [pytest.param("gloo", marks=pytest.mark.slow), "ucc_safe"])
def test_a_real_job(backend, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--master-port={port}"]
    job = subprocess.run(
        [*torchrun, "--nproc-per-node=2", "--no-python", sys.executable, "-c", JOB, backend],
        env=os.environ | {"UCC_SAFE_REPORT_DIR": str(tmp_path), "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        timeout=120,
    )
    for path in ["-", tmp_path] if backend == "ucc_safe" else ["-"]:
        command = [sys.executable, "-m", "ucc_safe", "explain", path]
        text = subprocess.check_output(command, input=job.stderr, timeout=60).decode()
        assert text.startswith("Rank 1 (") and "KeyError: 'the true cause'" in text
        assert "Also failed" not in text
