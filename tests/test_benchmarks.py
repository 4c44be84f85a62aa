"""The benchmarks' arithmetic, output and failures. Nothing here asserts a speed."""

import contextlib
import importlib.util
import json
import os
import pty
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.tooling

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
SCRIPTS = ["allreduce", "allgather", "reduce_scatter", "alltoall", "broadcast", "sendrecv"]
QUICK = ["--device", "cpu", "-b", "48", "-e", "64K", "-f", "1000", "-n", "2"]
BACKENDS = pytest.mark.parametrize("backend", ["gloo", "ucc_safe"])

# Runs a benchmark whose all_reduce does `fault` on rank 1. Forked ranks inherit the patch.
SABOTAGE = """
import os, runpy, signal, sys
import torch.distributed as dist

def all_reduce(tensor, *args, genuine=dist.all_reduce, **options):
    work = genuine(tensor, *args, **options)
    if dist.get_rank() == 1 and tensor.numel() > 1:
        {fault}
    return work

dist.all_reduce = all_reduce
del sys.argv[0]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run(script, *flags, fault=None, prefix=(), env=None, stderr=subprocess.PIPE):
    prefix = ["-c", SABOTAGE.format(fault=fault)] if fault else prefix
    command = [sys.executable, *prefix, BENCHMARKS / f"{script}.py", *flags]
    return subprocess.run(
        [str(word) for word in command],
        env={**os.environ, **(env or {})},
        stdout=subprocess.PIPE,
        stderr=stderr,
        text=True,
        timeout=120,
        check=False,
    )


def rows_of(result):
    return [line.split() for line in result.stdout.splitlines() if not line.startswith("#")]


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


@pytest.mark.parametrize(
    ("name", "count", "bus_bandwidth"),
    [
        ("allreduce", 1000, 3.0),
        ("allgather", 250, 1.5),
        ("reduce_scatter", 250, 1.5),
        ("alltoall", 250, 1.5),
        ("gather", 250, 1.5),
        ("scatter", 250, 1.5),
        ("broadcast", 1000, 2.0),
        ("reduce", 1000, 2.0),
        ("sendrecv", 1000, 2.0),
    ],
)
def test_formulas_are_those_of_nccl_tests(load, name, count, bus_bandwidth):
    case = load("runner.cases").Case.of_size(name, ranks=4, size=4003)
    assert (case.size, case.count) == (4000, count)
    assert case.algorithm_bandwidth(microseconds=2) == pytest.approx(2.0)
    assert case.bus_bandwidth(microseconds=2) == pytest.approx(bus_bandwidth)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("0", 0),
        ("8", 8),
        ("8B", 8),
        ("64k", 1 << 16),
        ("3MiB", 3 << 20),
        ("1.5G", 3 << 29),
        (".1K", 102),
        ("1e6", 10**6),
    ],
)
def test_sizes_are_binary(load, text, size):
    assert load("runner.flags").parse_size(text) == size


@pytest.fixture
def plan(load):
    """Gives the flags and the cases of a command line, without running it."""
    cli = load("runner.cli")

    def make(script, line):
        parser = cli._make_parser(script)
        flags = parser.parse_args(line.split())
        cli._check_flags(parser, flags, script)
        flags.ranks = flags.ranks or 2
        return flags, cli._cases(parser, flags, script)

    return make


@pytest.mark.parametrize(
    ("script", "line", "sizes"),
    [
        ("allreduce", "", [8 * 4**n for n in range(13)]),
        ("allreduce", "-b 8 -e 20 -i 6", [8, 12, 20]),
        ("allreduce", "-b 8 -e 32 -i 1 -f 2", [8, 16, 32]),
        ("allreduce", "--minbytes=1M --maxbytes=2.5M -f1", [1 << 20, 2 << 20]),
        ("allreduce", "-b 0 -e 8 -f 2", [0, 0, 0, 4, 8]),
        ("allreduce", "-e 0", [0]),
        ("allreduce", "-e 32 -N 2 -r all", [8, 32, 8, 32]),
        ("broadcast", "-e 8 -r all -g 3", [8, 8, 8]),
        ("sendrecv", "-b 7 -e 7 -d half", [6]),
        ("allgather", "-b 32 -e 256 -f 2 -g 3", [0, 48, 96, 240]),
        ("reduce_scatter", "-b 1K -e 1K -g 3 -d int8", [1008]),
        ("alltoall", "-b 1000 -e 1000 --ranks 2 -t 2 -d double", [960]),
    ],
)
def test_sizes_step_and_round_as_in_nccl_tests(plan, script, line, sizes):
    assert [case.size for case in plan(script, line)[1]] == sizes


def test_the_defaults_of_nccl_tests_are_accepted(plan):
    line = "-t 1 -g 1 -m 1 -N 1 -a 1 -I 0 -K 0 -p 0 -z 0 -G 0 -C 0 -R 0 -D 0 -V 16 -S 0 -M 0 -u 0"
    assert plan("allreduce", f"{line} -x 0 -y 0 -T 0")[1] == plan("allreduce", "")[1]


@pytest.mark.parametrize("fault", [1, float("nan")])
@pytest.mark.parametrize("operator", ["sum", "avg"])
def test_every_chunk_is_checked(load, operator, fault):
    module = load("runner.buffers")
    count = 2 * module.CHUNK + 5
    case = load("runner.cases").Case("allreduce", 1, count, operator=operator)
    buffers = module.Buffers(case, SimpleNamespace(rank=0, device="cpu"), in_place=False)
    buffers.fill()
    assert buffers.count_wrong() == count
    buffers.output.copy_(buffers.input)
    assert buffers.count_wrong() == 0
    buffers.output[[0, module.CHUNK - 1, module.CHUNK, -1]] += fault
    assert buffers.count_wrong() == 4


def test_the_footer_gives_the_worst_row_beside_each_target(load):
    table, describe = load("runner.table"), load("runner.targets").describe

    def lines(*times):
        counts = (0, 2, 1 << 20, 4 << 20, 16 << 20)
        cases = (load("runner.cases").Case("allreduce", 2, count) for count in counts)
        timings = ({True: table.Timing(time, 0, 0, 0)} for time in times)
        return [table.Line(case, 1, timing) for case, timing in zip(cases, timings, strict=False)]

    text = describe(lines(90, 32, 500, 1000, 5000), lines(1, 20, 100, 990, 4000))
    assert "80.0% at 64 MiB, the lowest (target: at least 97%)" in text
    assert "12.0 us at 8 B (target: at most 15 us)" in text
    assert describe(lines(90), lines(1)).count("not measured") == 2


def launcher(**more):
    return {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", **more}


@pytest.mark.parametrize(
    ("env", "size", "words"),
    [
        ({}, 8, None),
        ({}, 300, "do not fit"),
        (launcher(LOCAL_WORLD_SIZE="2"), 8, "NCCL_HOSTID"),
        (launcher(LOCAL_WORLD_SIZE="2", NCCL_HOSTID="first"), 8, None),
    ],
)
def test_two_ranks_on_one_gpu(load, monkeypatch, capsys, env, size, words):
    monkeypatch.setattr(load("runner.backends"), "why_missing", lambda _: None)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    gpu = SimpleNamespace(total_memory=1000)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: gpu)
    monkeypatch.setattr(os, "environ", env)
    parser, flags = load("runner.flags").Parser(), SimpleNamespace(device="cuda", ranks=2)
    with pytest.raises(SystemExit) if words else contextlib.nullcontext():
        load("runner.launch").check_machine(parser, flags, ["ucc_safe", "nccl"], size)
    assert (words or "") in capsys.readouterr().err


@pytest.mark.parametrize(
    ("env", "flags", "words"),
    [
        (launcher(), "-g 2", "must be 1"),
        (launcher(WORLD_SIZE="two"), "", "WORLD_SIZE: 'two' is not"),
        (launcher(MASTER_PORT="none"), "--device cpu", "cannot join"),
        ({"OMPI_COMM_WORLD_SIZE": "8"}, "-g 1", "use torchrun"),
    ],
)
def test_a_bad_launch_is_answered_in_one_line(env, flags, words):
    result = run("allreduce", *flags.split(), env=env)
    [line] = result.stderr.splitlines()
    assert result.returncode and words in line


@pytest.mark.parametrize(
    ("kind", "target", "value", "holds"),
    [
        ("speedup", 2, 3, True),
        ("speedup", 4, 3, False),
        ("cost", 2, 3, False),
        ("excess", 15, 10, True),
        ("cost", None, 3, None),
    ],
)
def test_targets_are_judged_within_rounds(load, kind, target, value, holds):
    model = load("comparison.model")
    row = model.Row(2, "allreduce", 8)
    columns = {
        "left": model.Column("gloo", [], rounds={row: [3, 20, 100]}),
        "right": model.Column("ucc_safe", [], rounds={row: [1, 10, 2]}),
    }
    comparison = model.Comparison("left", "right", lambda _: target, kind)
    part = model.Part("title", columns, [comparison])
    assert part.judge(comparison) == {row: (value, target, holds)}
    assert ("missed" in load("comparison.report").summary({"part": part})) == (holds is False)


@pytest.mark.parametrize(
    ("script", "flags", "words"),
    [
        ("allreduce", "-b 1X", "'1X' is not a size"),
        ("allreduce", "-b 2M -e 1M", "2 MiB, is above the last"),
        ("allreduce", "-e 1e999G", "too large"),
        ("allreduce", "-e 1000000G", "do not fit"),
        ("allreduce", "-e 8G -i 1", "sizes are more than"),
        ("allreduce", "-i 0", "never leaves"),
        ("allreduce", "-N 0", "never end"),
        ("allreduce", "-N 999999999", "rows, more than"),
        ("allreduce", "-n 999999999999", "calls: lower -n"),
        ("allreduce", "-g 99999", "too many"),
        ("allreduce", "-m 4", "only 1 is supported: torch"),
        ("allreduce", "--cudagraph=5", "not replayed"),
        ("allreduce", "-C 1", "launch_time.py"),
        ("allreduce", "-o mulsum", "not every backend has mulsum"),
        ("allreduce", "-d f8e4m3", "use uint8"),
        ("launch_time", "--rounds 0", "1 or more"),
        ("allreduce", "-n 0", "1 or more"),
        ("allreduce", "-d float7", "bfloat16"),
        ("allreduce", "--fast", "--fast"),
        ("allreduce", "--backends glue", "gloo"),
        ("allreduce", "--backends ucc_safe:tcp", ":shm"),
        ("allreduce", "--backends ucxx", "sendrecv.py"),
        ("allreduce", "-J /no/such/folder/out.json", "cannot write"),
        ("allreduce", "--device cuda", "needs a GPU"),
        ("allreduce", "--backends nccl", "needs --device cuda"),
        ("broadcast", "-r 2", "not one of 2 ranks"),
        ("sendrecv", "--ranks 1", "two ranks"),
        ("compare", "--parts everything", "scaling"),
        ("compare", "--parts gpu", "two GPUs"),
    ],
)
def test_a_bad_flag_is_answered_in_one_line(script, flags, words):
    result = run(script, *flags.split(), env={"CUDA_VISIBLE_DEVICES": ""})
    assert (result.returncode, result.stdout) == (2, "")
    [line] = result.stderr.splitlines()
    assert words in line


@BACKENDS
@pytest.mark.parametrize("script", SCRIPTS)
def test_table_and_json_agree(script, backend, tmp_path):
    path = tmp_path / "out.json"
    result = run(script, *QUICK, "--ranks", 3, "-r", 1, "--backends", backend, "-J", path)
    assert result.returncode == 0, result.stderr
    document = json.loads(path.read_text())
    assert (document["version"], document["benchmark"], document["ranks"]) == (1, script, 3)
    [results] = [entry["results"] for entry in document["runs"]]
    assert [entry["size"] for entry in results] == [48, 48000]
    for row, entry in zip(rows_of(result), results, strict=True):
        timing = entry["out_of_place"]
        assert len(row) == 13
        assert (int(row[0]), int(row[1])) == (entry["size"], entry["count"])
        assert float(row[5]) == pytest.approx(timing["time_us"], abs=0.01)
        assert timing["algbw_gb_s"] == pytest.approx(entry["size"] / timing["time_us"] / 1e3)
        assert (row[8], timing["wrong"]) == ("0", 0)


@pytest.mark.parametrize(
    ("script", "flags", "rows"),
    [
        ("broadcast", "-r all -T 9999999 -z 1 -a 0", 4),
        ("allgather", "-N 2 -T 0 -z 2 -a 2", 4),
        ("reduce_scatter", "-z 3 -a 3", 2),
        ("allreduce", "-g 1 -t 1 -m 1", 2),
        ("alltoall", "-p 1", 2),
        ("sendrecv", "-y 1", 2),
    ],
)
def test_command_lines_of_nccl_tests_run(script, flags, rows, tmp_path):
    path = tmp_path / "out.json"
    sizes = ["-b", 0, "-e", "1.5K", "-i", "1.5K", "-n", 2]
    result = run(script, "--device=cpu", *sizes, *flags.split(), f"--output_file={path}")
    assert (result.returncode, result.stderr) == (0, "")
    for entry in json.loads(path.read_text())["runs"]:
        assert [row["size"] for row in entry["results"]] == [0, 1536] * (rows // 2)


def test_launch_time_gives_medians_and_their_ratio(tmp_path):
    path = tmp_path / "out.json"
    result = run("launch_time", "--device", "cpu", "--rounds", 2, "-n", 2, "-J", path)
    assert result.returncode == 0, result.stderr
    assert [row[0] for row in rows_of(result)] == ["blocking", "async+wait"]
    for row, entry in zip(rows_of(result), json.loads(path.read_text())["results"], strict=True):
        ours, theirs = entry["time_us"]["ucc_safe"], entry["time_us"]["gloo"]
        assert [*map(float, row[1:])] == pytest.approx([ours, theirs, ours / theirs], abs=0.01)


def test_launch_time_fails_on_a_wrong_result():
    fault = "work or tensor.add_(1)"
    result = run("launch_time", "--device", "cpu", "--rounds", 1, "-n", 1, fault=fault)
    assert result.returncode == 1
    assert "wrong elements" in result.stderr


def test_ucc_safe_runs_beside_gloo_by_default_in_every_type():
    result = run("allreduce", *QUICK, "-d", "all", "-o", "all", "--ranks", 3)
    assert result.returncode == 0, result.stderr
    assert "gloo / ucc_safe" in result.stdout
    assert result.stdout.count("Out of bounds values : 0 OK") == 2
    assert len({(row[2], row[3]) for row in rows_of(result)}) == 8 * 5


def test_ucc_safe_takes_the_engine_that_is_named():
    result = run("allreduce", *QUICK, "--backends", "ucc_safe:shm,ucc_safe:gloo:unchecked")
    assert result.returncode == 0, result.stderr
    assert "# ucc_safe:shm: route shm" in result.stdout
    assert "# ucc_safe:gloo:unchecked: route gloo" in result.stdout


@BACKENDS
def test_joins_torchrun(backend):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=3", f"--master-port={port}"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "UCC_SAFE_INTERFACE": "lo"}
    result = run("allreduce", *QUICK, "--backends", backend, prefix=torchrun, env=loopback)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("# allreduce, ranks: 3") == 1
    assert len(rows_of(result)) == 2


def test_a_wrong_result_is_counted_and_fails_the_run():
    result = run("allreduce", *QUICK, "--backends", "gloo", fault="tensor[-1] += 1")
    assert result.returncode == 1
    assert [(row[8], row[12]) for row in rows_of(result)] == [("1", "1"), ("1", "1")]
    assert "4 FAILED" in result.stdout


@BACKENDS
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "rank 1 died of SIGKILL"),
        ("raise ValueError('broken')", "rank 1 failed: ValueError: broken"),
        ("os.kill(os.getpid(), signal.SIGSTOP)", "rank 0 failed"),
    ],
    ids=["killed", "raises", "stopped"],
)
def test_a_lost_rank_ends_the_run(backend, fault, words):
    timeout = 3 if "SIGSTOP" in fault else 600
    result = run("allreduce", *QUICK, "--backends", backend, "-T", timeout, fault=fault)
    assert result.returncode == 1
    assert words in result.stderr


def test_progress_is_drawn_only_on_a_terminal():
    assert run("allreduce", *QUICK, "--backends", "gloo").stderr == ""
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as reader, open(terminal, "wb") as writer:
        run("allreduce", *QUICK, "--backends", "gloo", stderr=writer)
        assert b"gloo: 48 B (1 of 2)" in reader.read(4096)


@BACKENDS
def test_compare_writes_tables_json_and_plots(backend, tmp_path):
    flags = ["--parts", "allreduce,collectives,training", "--backends", f"{backend},gloo"]
    result = run("compare", *flags, "--sizes", "8", "--rounds", 1, "--output", tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert (tmp_path / "compare.md").read_text(encoding="utf-8").strip() == result.stdout.strip()
    document = json.loads((tmp_path / "compare.json").read_text())
    assert document["version"] == 1
    parts = document["parts"]
    assert len(parts["collectives"]["columns"][backend]["results"]) == 9
    assert parts["training"]["columns"][backend]["results"][0]["time_us"] > 0
    if backend == "ucc_safe":
        assert [entry["target"] for entry in parts["allreduce"]["comparisons"]] == [25, 20]
    if importlib.util.find_spec("matplotlib"):
        assert (tmp_path / "allreduce.png").read_bytes().startswith(b"\x89PNG")


def test_compare_gives_no_time_for_a_wrong_result(tmp_path):
    flags = ["--parts", "allreduce", "--backends", "gloo", "--output", tmp_path]
    result = run("compare", *flags, fault="tensor[0] += 1")
    assert result.returncode == 1
    assert "allreduce of 8 B of float32 gave 1 wrong elements" in result.stdout
    assert "µs" not in result.stdout
