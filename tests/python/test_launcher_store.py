"""The store that `ucc_safe.init()` hosts: where it listens, and how ranks find it."""

import os
import socket
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist
from test_launchers import free_port, no_outer_launcher  # noqa: F401

from hosts import hosts_fixture  # noqa: F401
from mishaps import wait_until
from ucc_safe.launchers import Launch, detect, open_store, store
from ucc_safe.launchers.location import StoreLocation


def meet(job, rank, size=2, seconds=20, host="127.0.0.1", port=0):
    location = StoreLocation(host, rank == 0, port, job)
    launch = Launch(rank, size, rank, "slurm")
    return store.Rendezvous(location, launch, timedelta(seconds=seconds)).open()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_jobs_whose_ports_collide_do_not_mix(monkeypatch):
    ports = [free_port(), free_port()]
    monkeypatch.setattr(store, "candidate_ports", lambda digest: ports)
    with ThreadPoolExecutor(4) as pool:
        first = pool.submit(meet, "first", 0)
        wait_until(lambda: is_listening(ports[0]))
        second = list(pool.map(meet, ["second"] * 2, [0, 1]))
        first_member = meet("first", 1)
    assert second[0].port == second[1].port != first_member.port == first.result().port


def test_a_timeout_names_who_is_missing():
    with pytest.raises(dist.DistStoreError, match=r"ranks 1 and 2 did not reach ucc_safe\.init"):
        meet(uuid.uuid4().hex, 0, size=3, seconds=0.2)
    for port in (0, free_port()):
        with pytest.raises(dist.DistStoreError, match=r"did not answer on 127\.0\.0\.1"):
            meet(uuid.uuid4().hex, 1, seconds=0.2, port=port)


def test_a_rank_that_tries_again_counts_once():
    job = uuid.uuid4().hex
    with ThreadPoolExecutor() as pool:
        first = pool.submit(meet, job, 0, size=3)
        ports = {meet(job, rank, size=3).port for rank in (1, 1, 1, 2)}
    assert ports == {first.result().port}


def test_a_port_that_accepts_and_stays_silent(run):
    def body(me):
        silent = socket.create_server(("127.0.0.1", 0))
        with silent, pytest.raises(dist.DistStoreError, match="did not answer"):
            meet("", 1, seconds=0.2, port=silent.getsockname()[1])

    run(body, 1, init=False)


def test_a_port_that_is_taken():
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        with pytest.raises(dist.DistNetworkError, match=f"port: {port}.*already in use"):
            meet("", 0, port=port)


def test_a_name_that_resolves_late_is_awaited_only_with_a_port(monkeypatch):
    def fail_once(*arguments, **options):
        monkeypatch.undo()
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", fail_once)
    with pytest.raises(dist.DistStoreError, match="cannot resolve 'localhost'"):
        meet("", 0, host="localhost")
    monkeypatch.setattr(socket, "getaddrinfo", fail_once)
    assert meet("", 0, host="localhost", port=free_port()).add("met", 1) == 1


def listening():
    table = subprocess.check_output(["ss", "-Hltn"], text=True)
    return [line.split()[3].rpartition(":")[0].strip("[]") for line in table.splitlines()]


@pytest.mark.parametrize(
    ("nodes", "variables", "own_name", "expected"),
    [
        (1, {"MASTER_ADDR": "node0"}, "198.18.0.1", "127.0.0.1"),
        (1, {"MASTER_PORT": "29500"}, "198.18.0.1", "127.0.0.1"),
        (2, {}, "198.18.0.1", "198.18.0.1"),
        (2, {"MASTER_PORT": "29500"}, "198.18.0.1", "198.18.0.1"),
        (2, {"MASTER_ADDR": "198.18.0.1"}, "127.0.1.1", "198.18.0.1"),
        (2, {"MASTER_ADDR": "fd00:18::1", "MASTER_PORT": "29500"}, "127.0.1.1", "fd00:18::1"),
        (2, {}, "127.0.1.1", "*"),
        (2, {"MASTER_PORT": "29500"}, "198.19.0.9", "*"),
    ],
)
def test_where_the_store_listens(run, hosts, nodes, variables, own_name, expected):
    cluster = hosts(nodes)
    if ":" in expected:
        cluster.add_network("eth1", "fd00:18::")
    for host in cluster:
        host.resolve("node0", own_name if host is cluster[0] else "198.18.0.1")
    sockets = 1 if "MASTER_PORT" in variables else 2  # The second is for discovery.

    def body(me):
        cluster[me.rank % nodes].enter()
        step = {"JOB_ID": 7, "STEP_ID": 0, "STEP_NUM_TASKS": 2, "STEP_NUM_NODES": nodes}
        step |= {"STEP_NODELIST": "node[0-1]", "PROCID": me.rank}
        step |= {"NODEID": me.rank % nodes, "LOCALID": me.rank // nodes}
        os.environ.update({f"SLURM_{name}": str(value) for name, value in step.items()})
        with ThreadPoolExecutor() as pool:
            if me.rank == 0:
                opening = pool.submit(open_store, detect(), timedelta(seconds=20))
                wait_until(lambda: len(listening()) == sockets)
            seen = listening()
            me.meet()
            opened = (
                opening.result() if me.rank == 0 else open_store(detect(), timedelta(seconds=20))
            )
        opened.set(str(me.rank), "")
        opened.wait(["0", "1"])
        me.meet()
        return seen

    outcome = run(body, init=False, env=variables)
    assert outcome.values[0] == [expected] * sockets
    assert ("listens on all addresses" in outcome.outputs[0]) == (expected == "*")
