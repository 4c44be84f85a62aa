"""RDMA cards that only sysfs shows, so UCX cannot open them."""

import json
import sys

import pytest
import torch.distributed as dist

import ucc_safe
from hosts import hosts_fixture, run_on_fixture  # noqa: F401
from ranks import check_sum


def add_cards(host, count, state):
    for index in range(count):
        port = host.folder / f"class/infiniband/mlx5_bond_{index}/ports/1"
        port.mkdir(parents=True)
        (port / "state").write_text(f"{state}\n")
    (host.folder / "class/net").mkdir()
    for name in ("eth0", "lo"):
        (host.folder / "class/net" / name).symlink_to(f"/sys/devices/virtual/net/{name}")
    host.command("mount", "--bind", host.folder / "class", "/sys/class")


@pytest.mark.parametrize(
    ("count", "state", "reason"),
    [(1, "1: DOWN", "the link is not active"), (64, "4: ACTIVE", "cannot open /dev/infiniband")],
)
def test_unused_ports_get_one_warning(hosts, run_on, count, state, reason):
    cluster = hosts(2)
    add_cards(cluster[1], count, state)

    def body(me):
        check_sum(dist.new_group(), count=100_000)
        return ucc_safe.status()

    outcome = run_on(cluster, body)
    for status in outcome.values:
        assert (status["engines"]["cpu"], status["declined"]) == (["shm", "ucc"], {})
        assert "tcp/eth0" in status["transports"]
    (warning,) = "".join(outcome.outputs).splitlines()
    assert "RDMA ports go unused on ranks 2 and 3. On node1: mlx5_bond_0:1" in warning
    assert reason in warning


def test_a_job_on_one_host_needs_no_card(hosts, run_on):
    cluster = hosts(1)
    add_cards(cluster[0], 1, "4: ACTIVE")
    outcome = run_on(cluster, lambda me: check_sum(), (0, 0), env={"UCC_SAFE_ENGINES": "ucc"})
    assert not any(outcome.outputs)


def test_the_doctor_finds_an_unused_port(hosts):
    (host,) = hosts(1)
    add_cards(host, 1, "4: ACTIVE")
    report = json.loads(host.command(sys.executable, "-m", "ucc_safe", "doctor", "--json"))
    texts = [finding["text"] for finding in report["findings"]]
    assert any(text.startswith("RDMA ports would go unused: mlx5_bond_0:1 (") for text in texts)
