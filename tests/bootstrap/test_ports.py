"""Where ranks listen, and whom they admit. The stranger is a third host of the test's own."""

import os
import re
import subprocess
import sys

import pytest
import torch.distributed as dist

import ucc_safe
from hosts import hosts_fixture, run_on_fixture  # noqa: F401
from ranks import check_sum

STORE = {"MASTER_ADDR": "198.18.0.1", "MASTER_PORT": "29500", "WORLD_SIZE": "2"}
VISIT = """
import socket, sys
for endpoint in sys.argv[1:]:
    try:
        socket.create_connection(endpoint.rsplit(":", 1), 2).recv(1)
    except TimeoutError:
        print("admitted")
    except ConnectionResetError:
        print("reset")
"""
# Enters the store before the job's second rank, and says when it loses the connection.
LINGER = """
import socket, time
for _ in range(400):
    try:
        connection = socket.create_connection(("198.18.0.1", 29500), 20)
        break
    except ConnectionRefusedError:
        time.sleep(0.05)
print("connected", flush=True)
print(connection.recv(1))
"""


def listening():
    table = subprocess.check_output(["ss", "-Hltnp"], text=True)
    return [line.split()[3] for line in table.splitlines() if f"pid={os.getpid()}," in line]


def visit(host, endpoints):
    endpoints = [re.sub(r"[][]", "", endpoint) for endpoint in endpoints]
    return host.command(sys.executable, "-Sc", VISIT, *endpoints).split()


@pytest.mark.parametrize("engine", ["shm", "ucc", "gloo"])
def test_one_host_listens_on_loopback_alone(hosts, run_on, engine):
    def body(me):
        check_sum(dist.new_group())
        return listening()

    for endpoints in run_on(hosts(1), body, (0, 0), env={"UCC_SAFE_ENGINES": engine}).values:
        assert {endpoint.split(":")[0] for endpoint in endpoints} == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("engine", "prefix"), [("ucc", "198.18.0."), ("gloo", "198.18.0."), ("ucc", "fd00::")]
)
def test_every_port_is_on_the_chosen_interface_and_refuses_a_stranger(
    hosts, run_on, engine, prefix
):
    cluster = hosts(3, prefix=prefix)
    cluster[0].add_dead_end("docker0", "172.17.0.1")

    def body(me):
        group = dist.new_group()
        endpoints = listening()
        assert len(endpoints) >= 3  # The failure detector's, and one for each group.
        assert all(f"{prefix}{me.rank + 1}" in endpoint for endpoint in endpoints)
        assert visit(cluster[2], endpoints) == ["reset"] * len(endpoints)
        check_sum(group, count=100_000)

    for output in run_on(cluster, body, (0, 1), env={"UCC_SAFE_ENGINES": engine}).outputs:
        assert output.count(f"refused a connection from {prefix}3,") == 1


@pytest.mark.parametrize(("admit", "answer"), [("", "reset"), ("198.18.0.2/31, ::2", "admitted")])
def test_our_store_admits_the_job_and_what_the_user_adds(hosts, run_on, admit, answer):
    cluster = hosts(3)

    def body(me):
        ucc_safe.init(rank=me.rank)
        assert visit(cluster[2], ["198.18.0.1:29500"]) == [answer]
        check_sum(dist.new_group())

    run_on(cluster, body, (0, 1), init=False, env=STORE | {"UCC_SAFE_ADMIT": admit})


def test_a_stranger_that_came_first_is_put_out_of_our_store(hosts, run_on):
    cluster = hosts(3)

    def body(me):
        if me.rank == 0:
            ucc_safe.init(rank=0)
            return
        command = ["nsenter", f"--net={cluster[2].path('net')}", sys.executable, "-Sc", LINGER]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as stranger:
            assert stranger.stdout.readline() == "connected\n"
            ucc_safe.init(rank=1)
            assert stranger.stdout.read() == "b''\n"

    run_on(cluster, body, (0, 1), init=False, env=STORE)


def test_a_subgroup_of_ours_leaves_the_store_of_a_gloo_job_open(hosts, run_on):
    def body(me):
        ucc_safe.init(rank=me.rank, backend="gloo")
        dist.new_group([0, 1], backend="ucc_safe")
        check_sum(dist.new_group())

    env = STORE | {"WORLD_SIZE": "3", "GLOO_SOCKET_IFNAME": "eth0"}
    run_on(hosts(3), body, (0, 1, 2), init=False, env=env)


@pytest.mark.parametrize("first", ["ucc_safe", "gloo"])
def test_our_store_opens_again_for_the_hosts_of_the_next_job(hosts, run_on, first):
    cluster = hosts(4)

    def body(me):
        if me.rank < 2:
            ucc_safe.init(rank=me.rank, backend=first)
            me.kept = dist.group.WORLD.get_group_store()
            dist.destroy_process_group()
        me.meet()
        ucc_safe.init(rank=me.rank, world_size=3)
        assert visit(cluster[3], ["198.18.0.1:29500"]) == ["reset"]
        check_sum()

    run_on(cluster, body, (0, 1, 2), init=False, env=STORE | {"GLOO_SOCKET_IFNAME": "eth0"})


def test_the_users_own_store_stays_open(hosts, run_on):
    cluster = hosts(3)

    def body(me):
        store = dist.TCPStore("127.0.0.1", 0, is_master=True)
        assert visit(cluster[2], [f"198.18.0.{me.rank + 1}:{store.port}"]) == ["admitted"]

    run_on(cluster, body, (0, 1), env={"UCC_SAFE_ENGINES": "gloo"})


@pytest.mark.parametrize("value", ["node7", "10.0.0.0/33", "10.0.0.0/", "::1/-1", "10.0.0"])
def test_a_bad_subnet_is_refused(run, value):
    def body(me):
        with pytest.raises(ValueError, match=r"UCC_SAFE_ADMIT .* addresses and subnets"):
            me.init()

    run(body, 1, init=False, env={"UCC_SAFE_ADMIT": value})
