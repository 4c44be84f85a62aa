"""`ucc-safe doctor`, alone and between hosts."""

import json
import os
import resource
import select
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import ucc_safe
from hosts import hosts_fixture  # noqa: F401
from ucc_safe import _native, cli
from ucc_safe.doctor import advice, facts, job_test, network_test

PASSED = {"shm": "passed", "ucc": "passed", "gloo": "passed"}


@pytest.fixture
def doctor(run):
    """Runs the command on forked ranks, and returns the exit status and what was printed.

    With `places`, a host for each rank, it runs as under a launcher.
    """

    def doctor(*options, places=None, size=None, prepare=None, env=None):
        def body(me):
            if places:
                places[me.rank].enter()
                os.environ.update(
                    RANK=str(me.rank),
                    WORLD_SIZE=str(size or me.size),
                    LOCAL_RANK=str(places[: me.rank].count(places[me.rank])),
                    MASTER_ADDR=places[0].addresses["eth0"],
                    MASTER_PORT="29500",
                )
            if prepare:
                prepare(me)
            return cli.main(["doctor", *options])

        outcome = run(body, len(places or [0]), init=False, env=env, limit=35)
        (status,) = set(outcome.values)
        assert not any(outcome.outputs[1:])
        text = outcome.outputs[0]
        return status, json.loads(text) if "--json" in options else text

    return doctor


def findings(report, severity):
    assert all(finding["remedy"] for finding in report["findings"])
    return [finding for finding in report["findings"] if finding["severity"] == severity]


def results(host):
    return {engine: host["engines"][engine]["result"] for engine in PASSED}


def command(*words, first_on_path=None):
    path = [str(first_on_path or ""), os.environ.get("PYTHONPATH", "")]
    return subprocess.run(
        [sys.executable, "-m", *words],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, path))},
        capture_output=True,
        text=True,
        timeout=90,
    )


# Alone


def test_a_healthy_host(doctor):
    status, report = doctor("--json", env={"UCC_SAFE_PEER_TIMEOUT": "7", "UCX_TLS": "tcp,self"})
    assert (status, report["version"], report["ok"], report["complete"]) == (0, 1, True, True)
    (host,) = report["hosts"]
    assert host["software"]["torch"]["version"] == torch.__version__
    for library in ("ucc", "ucx"):
        assert host["software"][library]["version"] == _native.build_info()[f"{library}_version"]
        assert Path(host["software"][library]["path"]).is_file()
    assert "tcp/lo" in host["transports"]
    assert host["limits"]["descriptors"] == resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    assert host["settings"]["UCC_SAFE_PEER_TIMEOUT"] == {"value": "7", "default": "60"}
    assert host["environment"]["UCX_TLS"] == "tcp,self"
    assert results(host) == PASSED
    assert all(host["engines"][engine]["engines"] == [engine] for engine in PASSED)


def test_alone_nothing_leaves_the_host_and_a_cramped_one_is_no_failure(doctor, hosts):
    (host,) = hosts(1, shm_size="1m")

    def cramp(me):
        host.enter()
        resource.setrlimit(resource.RLIMIT_NOFILE, (512, 512))

    before = host.traffic()
    status, text = doctor(prepare=cramp, env={"UCC_SAFE_REPORT_DIR": "/dev/null/reports"})
    assert host.traffic()[0] == before[0]
    assert status == 0
    for words in (
        "shm passed, ucc passed, gloo passed",
        "warning: a process may open only 512 descriptors",
        "remedy: Raise the limit on descriptors",
        "warning: no report can be written to /dev/null/reports",
        "note: /dev/shm has 1 MiB free",
    ):
        assert words in text
    assert text.endswith("A job would run, with shm on lo.\n")


@pytest.mark.parametrize(
    ("setting", "value", "words"),
    [("UCC_SAFE_CHECKS", "maybe", "must be 1, true"), ("UCC_SAFE_INTERFACE", "ib7", "These work")],
)
def test_a_bad_setting_is_one_error(doctor, setting, value, words):
    status, report = doctor("--json", env={setting: value})
    (error,) = findings(report, "error")
    assert (status, report["ok"]) == (1, False)
    assert setting in error["text"] and words in error["text"]
    assert not any(setting in one["text"] for one in findings(report, "warning"))


def built_otherwise(folder, **changes):
    (folder / "_build_info.json").write_text(json.dumps(_native.build_info() | changes))

    def prepare(me):
        _native._PACKAGE_DIR = str(folder)
        _native.load.cache_clear()

    return prepare


@pytest.mark.parametrize(("engines", "expected"), [("", 0), ("ucc", 1)])
def test_a_missing_ucc_fails_only_a_job_that_needs_it(doctor, tmp_path, engines, expected):
    prepare = built_otherwise(tmp_path, ucc_lib_dir=str(tmp_path))
    status, report = doctor("--json", prepare=prepare, env={"UCC_SAFE_ENGINES": engines})
    assert status == expected
    assert results(report["hosts"][0]) == PASSED | {"ucc": "failed"}
    assert f"cannot load {tmp_path}/libucc.so.1" in findings(report, "warning")[0]["text"]


def test_a_build_without_ucc_is_only_noted(doctor, tmp_path):
    status, report = doctor("--json", prepare=built_otherwise(tmp_path, ucc_source="none"))
    assert status == 0
    assert set(report["hosts"][0]["engines"]) == {"shm", "gloo"}
    assert any("UCC_SAFE_WITH_UCC=OFF" in one["text"] for one in findings(report, "note"))
    assert not any("UCC" in one["text"] for one in findings(report, "warning"))


def test_a_build_for_another_torch(doctor, tmp_path):
    prepare = built_otherwise(
        tmp_path, torch_version="1.0", cuda_plugins_omitted="no CUDA 11 build"
    )
    status, text = doctor(prepare=prepare)
    assert status == 1
    assert "error: ucc_safe was built for torch 1.0" in text
    assert "pip install" in text and "--force-reinstall" in text
    assert "left out: no CUDA 11 build" in text


def test_an_extension_that_does_not_load(tmp_path):
    copy = tmp_path / "ucc_safe"
    keep_out = shutil.ignore_patterns("*.so", "*.so.*")
    shutil.copytree(Path(ucc_safe.__file__).parent, copy, ignore=keep_out)
    (copy / "_C.so").write_text("damaged")
    done = command("ucc_safe", "doctor", "--json", first_on_path=tmp_path)
    report = json.loads(done.stdout)
    (error,) = findings(report, "error")
    assert (done.returncode, done.stderr) == (1, "")
    assert "does not load" in error["text"] and error["remedy"].startswith("Rebuild it")
    assert report["hosts"][0]["software"]["torch"]["version"] == torch.__version__


@pytest.mark.parametrize(
    ("source", "status", "words"),
    [
        ("raise ImportError('no libtorch')", 1, "ImportError: no libtorch"),
        ("import os; os.write(2, b'bad luck'); os.kill(os.getpid(), 9)", 1, "(Killed) bad luck"),
        ("import time; time.sleep(60)", 0, "the checks are incomplete"),
    ],
)
def test_there_is_a_report_whatever_torch_does(tmp_path, source, status, words):
    (tmp_path / "torch.py").write_text(source)
    started = time.monotonic()
    done = command("ucc_safe", "doctor", "--limit", "5", first_on_path=tmp_path)
    assert time.monotonic() - started < 20
    assert (done.returncode, done.stderr) == (status, "")
    assert "stopped while importing torch" in done.stdout and words in done.stdout


def test_a_crash_in_a_later_step_keeps_the_facts_so_far(doctor):
    def crash_at_extension(me):
        _native.build_info = lambda: os._exit(3)

    status, report = doctor("--json", prepare=crash_at_extension)
    (error,) = findings(report, "error")
    assert (status, report["complete"]) == (1, False)
    assert error["text"].endswith("loading the extension: the process ended (status 3)")
    assert report["hosts"][0]["software"]["torch"]["version"] == torch.__version__


def test_a_killed_doctor_leaves_no_process(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (tmp_path / "torch.py").write_text(f"import time; held = open('{pipe}', 'w'); time.sleep(60)")
    words = [sys.executable, "-m", "ucc_safe", "doctor", "--limit=100"]
    with subprocess.Popen(words, cwd=tmp_path) as process, pipe.open() as reader:
        process.kill()
        assert select.select([reader], [], [], 10)[0], "its child still holds the pipe open"


def test_bad_launcher_variables(doctor):
    status, text = doctor(env={"RANK": "4", "WORLD_SIZE": "2"})
    assert status == 1
    assert text.startswith("error: RANK is '4'")


@pytest.mark.parametrize("limit", ["0", "nan", "soon"])
def test_a_bad_limit(limit, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["doctor", "--limit", limit])
    assert "is not a number from 5 to 3600" in capsys.readouterr().err


def test_advice_on_hardware_that_the_tests_lack():
    host = facts.system() | {
        "rdma_ports": [{"name": "mlx5_0:1", "state": "1: DOWN"}],
        "limits": {"descriptors": None, "locked_memory": 65536},
        "dev_shm": {"size": 1 << 40, "free": 1 << 40},
        "gpus": [{"type": "cuda", "name": "H100"}],
        "build": {"cuda_plugins_omitted": "no CUDA 11 build"},
    }
    locked, port, plugins = (finding.text for finding in advice.on_host(host, 2))
    assert "only 64 KiB may be locked" in locked
    assert "mlx5_0:1 is not active" in port
    assert "UCC cannot move CUDA memory: no CUDA 11 build" in plugins


# Under a launcher


def test_torchrun():
    launcher = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = command(*launcher, "--nproc-per-node=2", "-m", "ucc_safe", "doctor", "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert (report["launcher"], report["complete"], report["paths"]) == ("torchrun", True, [])
    assert [host["ranks"] for host in report["hosts"]] == [[0, 1]]
    assert report["job"]["engines"] == ["shm"]


def test_who_reaches_whom_and_what_differs(doctor, hosts):
    first, second = cluster = hosts()
    cluster.add_network("eth1", "fd00:18::")
    second.drop("iifname eth1 tcp flags == syn")
    for host in cluster:
        host.add_dead_end("docker0", "198.19.0.1")

    def differ(me):
        if me.rank == 2:
            os.environ["UCX_RNDV_THRESH"] = "64k"

    status, report = doctor("--json", places=[first, second, first], prepare=differ)
    assert (status, report["complete"]) == (0, True)
    assert {host["name"]: host["ranks"] for host in report["hosts"]} == {
        "node0": [0, 2],
        "node1": [1],
    }
    assert all(results(host) == PASSED for host in report["hosts"])
    assert {(p["from"], p["to"], p["interface"]): p["error"] for p in report["paths"]} == {
        (0, 1, "eth0"): None,
        (1, 0, "eth0"): None,
        (0, 1, "eth1"): "no answer",
        (1, 0, "eth1"): None,
        (0, 1, "docker0"): "both hosts have this address",
        (1, 0, "docker0"): "both hosts have this address",
    }
    assert all(p["round_trip_us"] > 0 and p["gbps"] > 0 for p in report["paths"] if not p["error"])
    sides = [{"value": None, "ranks": [0, 1]}, {"value": "64k", "ranks": [2]}]
    assert report["differences"] == [{"what": "UCX_RNDV_THRESH", "values": sides}]
    assert (report["job"]["engines"], report["job"]["interface"]) == (["shm", "ucc"], "eth0")


def test_the_bandwidth_is_the_links(doctor, hosts):
    cluster = hosts()
    shaper = ["tbf", "rate", "40mbit", "burst", "4kb", "latency", "200ms"]
    cluster[0].command("tc", "qdisc", "add", "dev", "eth0", "root", *shaper)
    _, report = doctor("--json", places=cluster)
    (shaped,) = (path for path in report["paths"] if path["from"] == 0)
    assert 0 < shaped["gbps"] < 0.06


def test_a_firewall_that_lets_only_the_store_through(doctor, hosts):
    cluster = hosts()
    for host in cluster:
        host.drop("iifname eth0 tcp dport != 29500 tcp flags == syn")
    status, text = doctor(places=cluster)
    assert status == 1
    assert "node0 -> node1  eth0  198.18.0.2  no answer" in text
    assert "node1 (rank 1) cannot reach node0 (rank 0)" in text
    assert "remedy: Let TCP pass between these hosts" in text
    assert text.endswith("A job would fail.\n")


def test_a_fallback_is_a_warning(doctor, hosts):
    cluster = hosts()
    for i, host in enumerate(cluster):
        host.add_dead_end("roce0", f"198.19.{i}.1")
    status, text = doctor(places=cluster, env={"UCX_NET_DEVICES": "roce0"})
    assert status == 0
    assert "warning: a job falls back, because ucc on all devices was declined" in text
    assert text.endswith("A job would run, with ucc on eth0.\n")


def test_hosts_that_disagree_on_a_setting(doctor, hosts):
    def disagree(me):
        os.environ["UCC_SAFE_CHECKS"] = str(me.rank)

    status, report = doctor("--json", places=hosts(), prepare=disagree)
    assert status == 1
    assert "UCC_SAFE_CHECKS" in findings(report, "error")[0]["text"]
    assert [difference["what"] for difference in report["differences"]] == ["UCC_SAFE_CHECKS"]


def test_one_host_whose_extension_does_not_load(doctor, hosts, tmp_path):
    spoil = built_otherwise(tmp_path, torch_version="1.0")
    status, report = doctor("--json", places=hosts(), prepare=lambda me: me.rank and spoil(me))
    (error,) = findings(report, "error")
    assert (status, error["ranks"], report["job"]) == (1, [1], None)
    assert "built for torch 1.0" in error["text"]


def test_a_rank_that_does_not_come(doctor, hosts):
    status, report = doctor("--json", "--limit", "8", places=hosts(1), size=2)
    assert status == 1
    assert [error["text"] for error in findings(report, "error")] == ["rank 1 did not come"]


def test_a_large_job_probes_few_hosts():
    assert network_test.targets_of(4, [0, 2, 4, 6]) == [6, 0, 2]
    assert network_test.targets_of(0, list(range(1000))) == [1 << power for power in range(10)]


def test_a_listener_answers_only_to_its_token(run):
    def body(me):
        (endpoint,) = network_test.listen(
            [{"name": "lo", "address": "127.0.0.1", "loopback": False}]
        )
        with socket.create_connection(("127.0.0.1", endpoint["port"]), timeout=10) as stranger:
            stranger.sendall(bytes(16))
            return stranger.recv(1)

    assert run(body, 1, init=False).values == [b""]


@pytest.mark.parametrize(
    ("engines", "gpus", "device"),
    [("nccl", 2, "cuda:1"), ("nccl", 0, "cpu"), ("xccl", 2, "cpu"), ("nccl,gloo", 2, "cpu")],
)
def test_the_test_job_takes_a_gpu_if_no_engine_for_the_cpu_is_named(engines, gpus, device):
    host = {"settings": {"UCC_SAFE_ENGINES": {"value": engines}}, "gpus": [{"type": "cuda"}] * gpus}
    assert job_test.device_for_job(host, local_rank=3) == device
