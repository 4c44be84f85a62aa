"""Jobs on several hosts: the choice of network, the ladder of engines, and two levels."""

import contextlib
import ctypes
import errno
import functools
import os
import re
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ucc_safe
from hosts import enter_container, hosts_fixture, run_on_fixture  # noqa: F401
from ranks import check_sum

MIB = 1 << 20
PAIRS = (0, 0, 1, 1)


def pass_round_a_ring(count):
    rank, size = dist.get_rank(), dist.get_world_size()
    sending = dist.isend(torch.full((count,), rank), (rank + 1) % size)
    received = torch.empty(count, dtype=torch.int64)
    dist.recv(received, (rank - 1) % size)
    sending.wait()
    assert received.eq((rank - 1) % size).all()


def exercise(me):
    """Returns the status of the world, and of a subgroup that spans the hosts."""
    check_sum()
    check_sum(count=MIB)
    pass_round_a_ring(20_000)
    across = dist.new_group([0, me.size - 1])
    if me.rank not in (0, me.size - 1):
        return ucc_safe.status(), None
    check_sum(across)
    return ucc_safe.status(), ucc_safe.status(across)


def assert_route(outcome, engines=("shm", "ucc"), interface="eth0"):
    """The job took this route at the first try, and said nothing."""
    for world, across in outcome.values:
        assert world["engines"]["cpu"] == list(engines)
        assert across is None or across["engines"]["cpu"] == [engines[-1]]
        for status in filter(None, (world, across)):
            assert (status["interface"], status["declined"]) == (interface, {})
    assert not any(outcome.outputs)


def fail_to_init(me):
    with pytest.raises(ucc_safe.BootstrapError) as caught:
        me.init()
    return str(caught.value), caught.value.ranks


# The choice of network


def test_names_that_do_not_resolve_with_a_file_store(hosts, run_on):
    cluster = hosts()
    assert_route(run_on(cluster, exercise))
    assert min(cluster[0].traffic()) > 4 * MIB


@pytest.mark.parametrize("wide", ["ucc", "gloo"])
def test_names_that_resolve_to_loopback(hosts, run_on, wide):
    cluster = hosts()
    for host in cluster:
        host.resolve(host.name, "127.0.1.1")
    cluster[1].resolve("node0", cluster[0].addresses["eth0"])
    store = {"init_method": "tcp://node0:29500"}
    outcome = run_on(cluster, exercise, prepare=lambda me: store, engine=f"shm,{wide}")
    for world, across in outcome.values:  # torch's store warns that it cannot name its peers.
        assert (world["engines"]["cpu"], world["interface"]) == (["shm", wide], "eth0")
        assert across is None or across["engines"]["cpu"] == [wide]
        assert not world["declined"]


@pytest.mark.parametrize("decoy", ["no route", "same address", "drops", "drops one way"])
def test_a_faster_decoy_is_passed_over(hosts, run_on, decoy):
    cluster = hosts()
    if decoy.startswith("drops"):
        cluster.add_network("docker0", "198.19.0.")
        for host in cluster[: 1 if decoy == "drops one way" else 2]:
            host.drop("iifname docker0")
    else:
        for i, host in enumerate(cluster):
            host.add_dead_end("docker0", f"198.19.{i if decoy == 'no route' else 0}.1")
    for host in cluster:
        host.claim_speed("docker0", 400_000)
    assert_route(run_on(cluster, exercise))


def test_a_faster_network_that_misses_one_host_is_passed_over_by_all(hosts, run_on):
    cluster = hosts(4)
    cluster.add_network("eth1", "198.19.0.")
    cluster[3].drop("iifname eth1")
    for host in cluster:
        host.claim_speed("eth1", 400_000)
    assert_route(run_on(cluster, exercise, (0, 1, 2, 3)), ("ucc",))


@pytest.mark.parametrize("fastest", ["eth0", "eth1"])
def test_the_fastest_network_carries_the_data(hosts, run_on, fastest):
    cluster = hosts()
    cluster.add_network("eth1", "198.19.0.")
    for host in cluster:
        host.claim_speed(fastest, 100_000)
    assert_route(run_on(cluster, exercise), interface=fastest)
    assert max(cluster[0].traffic({"eth0": "eth1", "eth1": "eth0"}[fastest])) < 20_000


@pytest.mark.parametrize("wide", ["ucc", "gloo"])
def test_ipv6_alone(hosts, run_on, wide):
    outcome = run_on(hosts(prefix="fd00:18::"), exercise, engine=f"shm,{wide}")
    assert_route(outcome, ("shm", wide))


def test_twin_hosts_with_one_name_and_boot_id(hosts, run_on):
    cluster = hosts(twins=True)
    assert_route(run_on(cluster, exercise))
    assert min(cluster[0].traffic()) > 4 * MIB


@pytest.mark.parametrize(("places", "interface"), [((0, 0), "lo"), (PAIRS, "eth0")])
def test_containers_in_which_every_rank_is_process_one(hosts, run_on, places, interface):
    outcome = run_on(hosts(twins=True), exercise, places, prepare=lambda me: enter_container())
    assert_route(outcome, ("ucc",), interface)


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("engines", [("shm", "ucc"), ("ucc",)], ids="+".join)
def test_a_tiny_dev_shm(hosts, run_on, engines, full):
    def fill(me):
        with contextlib.suppress(OSError):
            Path(f"/dev/shm/filler{me.rank}").write_bytes(bytes(MIB))
        assert os.statvfs("/dev/shm").f_bavail == 0

    cluster = hosts(shm_size="64k")
    outcome = run_on(cluster, exercise, prepare=fill if full else None, engine=",".join(engines))
    assert_route(outcome, engines)


def forbid(*system_calls):
    seccomp = ctypes.CDLL("libseccomp.so.2")
    seccomp.seccomp_init.restype = ctypes.c_void_p
    allow, refuse = 0x7FFF0000, 0x00050000 | errno.EPERM
    profile = ctypes.c_void_p(seccomp.seccomp_init(allow))
    for name in system_calls:
        number = seccomp.seccomp_syscall_resolve_name(name.encode())
        assert seccomp.seccomp_rule_add(profile, refuse, number, 0) == 0
    assert seccomp.seccomp_load(profile) == 0


@pytest.mark.parametrize("engines", [("shm", "ucc"), ("ucc",)], ids="+".join)
def test_a_seccomp_profile_that_forbids_reading_other_processes(hosts, run_on, engines):
    def confine(me):
        forbid("process_vm_readv", "process_vm_writev", "ptrace", "pidfd_getfd")
        assert ctypes.CDLL(None).process_vm_readv(os.getpid(), None, 0, None, 0, 0) == -1

    assert_route(run_on(hosts(), exercise, prepare=confine, engine=",".join(engines)), engines)


@pytest.mark.parametrize("wide", ["ucc", "gloo"])
def test_a_named_interface_wins_over_a_faster_one(hosts, run_on, wide):
    cluster = hosts()
    cluster.add_network("eth1", "198.19.0.")
    for host in cluster:
        host.claim_speed("eth1", 1000)
    outcome = run_on(cluster, exercise, engine=f"shm,{wide}", env={"UCC_SAFE_INTERFACE": "eth1"})
    assert_route(outcome, ("shm", wide), "eth1")
    assert max(cluster[0].traffic("eth0")) < 20_000


@pytest.mark.parametrize(
    ("name", "trouble"),
    [("docker0", "cannot reach it"), ("lo", "cannot reach it"), ("ib7", "no such interface")],
)
def test_a_wrong_interface_is_answered_with_those_that_work(hosts, run_on, name, trouble):
    cluster = hosts()
    for i, host in enumerate(cluster):
        host.add_dead_end("docker0", f"198.19.{i}.1")
    outcome = run_on(cluster, fail_to_init, init=False, env={"UCC_SAFE_INTERFACE": name})
    for message, _ in outcome.values:
        assert f"UCC_SAFE_INTERFACE is {name} on node0" in message
        assert trouble in message
        assert message.endswith("These work: eth0 (198.18.0.1)")


def test_no_path_at_all(hosts, run_on):
    cluster = hosts()
    cluster[1].drop("iifname eth0")
    for message, _ in run_on(cluster, fail_to_init, init=False, limit=25).values:
        assert "node0 (rank 0) cannot reach node1 (rank 2) on eth0, 198.18.0.2 port" in message
        assert "node1 (rank 2) cannot reach node0 (rank 0) on eth0, 198.18.0.1 port" in message


def test_one_host_of_three_that_takes_no_connections_is_blamed_alone(hosts, run_on):
    cluster = hosts(3)
    cluster[2].drop("iifname eth0 tcp flags == syn")
    for message, ranks in run_on(cluster, fail_to_init, (0, 1, 2), init=False, limit=25).values:
        assert ranks == [2]
        assert "node1 (rank 1) cannot reach node2 (rank 2)" in message


def test_sixteen_ranks_on_two_hosts(hosts, run_on):
    def body(me):
        me.meet()
        started = time.monotonic()
        me.init()
        seconds = time.monotonic() - started
        return seconds, exercise(me)

    outcome = run_on(hosts(), body, [0] * 8 + [1] * 8, init=False)
    seconds, outcome.values = zip(*outcome.values, strict=True)
    print(f"init took {max(seconds):.2f} s")
    assert_route(outcome)


# The ladder


def exercise_after_a_fallback(me):
    started = time.monotonic()
    statuses = exercise(me)
    assert time.monotonic() - started < 5, "the subgroup waited for the failed rung again"
    return statuses


def the_warning(outcome):
    (warning,) = "".join(outcome.outputs).splitlines()
    return warning


def test_a_device_that_drops_packets_costs_one_warning(hosts, run_on):
    cluster = hosts()
    cluster.add_network("roce0", "198.19.0.")
    for host in cluster:
        host.drop("iifname roce0")
    outcome = run_on(cluster, exercise_after_a_fallback, env={"UCX_NET_DEVICES": "roce0"}, limit=30)
    warning = the_warning(outcome)
    assert "using shm and ucc over tcp" in warning
    assert re.search(r"no data came from ranks? \d.* over roce0", warning)
    for world, across in outcome.values:
        assert (world["engines"]["cpu"], world["interface"]) == (["shm", "ucc"], "eth0")
        for status in filter(None, (world, across)):
            assert list(status["declined"]) == ["ucc on all devices"]


def test_the_warning_quotes_ucx(hosts, run_on):
    cluster = hosts()
    for i, host in enumerate(cluster):
        host.add_dead_end("roce0", f"198.19.{i}.1")
    outcome = run_on(cluster, exercise_after_a_fallback, env={"UCX_NET_DEVICES": "roce0"}, limit=30)
    warning = the_warning(outcome)
    assert "using shm and ucc over tcp" in warning
    assert re.search(r"rank \d.*roce0", warning)
    assert re.search("unreachable|no route", warning, re.IGNORECASE)


def test_gloo_serves_where_only_the_ports_of_ucx_are_blocked(hosts, run_on):
    cluster = hosts()
    for host in cluster:
        host.drop("iifname eth0 tcp dport 15000-15099")
    env = {"UCX_TCP_PORT_RANGE": "15000-15099"}
    outcome = run_on(cluster, exercise_after_a_fallback, env=env, limit=30)
    assert "using shm and gloo, because ucc was declined by rank" in the_warning(outcome)
    for world, across in outcome.values:
        assert (world["engines"]["cpu"], list(world["declined"])) == (["shm", "gloo"], ["ucc"])
        assert across is None or across["engines"]["cpu"] == ["gloo"]


# Two levels


@functools.cache
def inputs(size, count, dtype):
    """Row i is rank i's. Sums are exact in float32, but not in bfloat16."""
    generator = torch.Generator().manual_seed(count)
    return torch.randint(-255, 256, (size, count), generator=generator, dtype=torch.int16).to(dtype)


def check_reductions(me, count):
    factors = torch.arange(2.0, me.size + 2)
    premul = dist._make_nccl_premul_sum(factors[me.rank].item())
    cases = [
        (torch.float32, dist.ReduceOp.SUM, lambda x: x.sum(0)),
        (torch.float32, dist.ReduceOp.MAX, lambda x: x.amax(0)),
        (torch.float32, premul, lambda x: (x * factors[:, None]).sum(0)),
        (torch.bfloat16, dist.ReduceOp.SUM, lambda x: x.float().sum(0)),
        (torch.bfloat16, dist.ReduceOp.AVG, lambda x: x.float().sum(0) / me.size),
        (torch.int32, dist.ReduceOp.AVG, lambda x: x.sum(0).div(me.size, rounding_mode="trunc")),
        (torch.int8, dist.ReduceOp.AVG, lambda x: x.sum(0).div(me.size, rounding_mode="trunc")),
    ]
    for dtype, operator, reference in cases:
        rows = inputs(me.size, count, dtype)
        tensor = rows[me.rank].clone()
        dist.all_reduce(tensor, operator)
        assert tensor.equal(reference(rows).to(dtype)), (count, dtype, operator)


def check_rooted(me, count):
    rows = inputs(me.size, count, torch.bfloat16)
    total = rows.float().sum(0).bfloat16()
    for root in (0, 1, me.size - 1):
        tensor = rows[me.rank].clone()
        dist.reduce(tensor, root)
        assert tensor.equal(total if me.rank == root else rows[me.rank]), (count, root)
        tensor = rows[me.rank].clone()
        dist.broadcast(tensor, root)
        assert tensor.equal(rows[root]), (count, root)


def check_uneven(me, count):
    counts = [count * ((rank + 2) % 3) // 2 for rank in range(me.size)]  # Rank 1 has nothing.
    rows = inputs(me.size, sum(counts), torch.bfloat16)
    sums = rows.float().sum(0).bfloat16().split(counts)
    part = torch.empty_like(sums[me.rank])
    dist.reduce_scatter(part, list(rows[me.rank].split(counts)))
    assert part.equal(sums[me.rank]), count
    parts = [torch.empty_like(one) for one in sums]
    dist.all_gather(parts, part)
    assert all(map(torch.equal, parts, sums)), count


@pytest.mark.parametrize("wide", ["ucc", "gloo"])
@pytest.mark.parametrize(
    "places",
    [(0, 0, 0, 1), (0, 1, 0, 1, 0), (2, 0, 1, 0, 1, 0)],
    ids=["uneven", "interleaved", "three hosts"],
)
def test_two_levels_match_a_reference(hosts, run_on, places, wide):
    def body(me):
        for count in (1, 1021, 700_001):
            check_reductions(me, count)
            check_rooted(me, count)
            check_uneven(me, count)
        return ucc_safe.status()

    outcome = run_on(hosts(max(places) + 1), body, places, engine=f"shm,{wide}")
    for status in outcome.values:
        assert (status["engines"]["cpu"], status["declined"]) == (["shm", wide], {})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_an_allreduce_crosses_the_link_once(hosts, run_on, dtype):
    cluster, size = hosts(), 16 * MIB

    def body(me):
        tensor = torch.ones(size // dtype.itemsize, dtype=dtype)
        me.meet()
        before = cluster[0].traffic() if me.rank == 0 else None
        me.meet()
        dist.all_reduce(tensor)
        assert tensor.eq(me.size).all()
        me.meet()
        if before:
            return [(b - a) / size for a, b in zip(before, cluster[0].traffic(), strict=True)]

    sent, received = run_on(cluster, body, [0] * 4 + [1] * 4).values[0]
    print(f"sent {sent:.3f} and received {received:.3f} times the tensor")
    # Half types go to their owner as float32 partial sums, so as to round once: (2 + 1) / 2.
    least = 1.5 if dtype == torch.bfloat16 else 1
    assert least <= min(sent, received) <= max(sent, received) <= 1.1 * least


# Carrying on


def sum_until_a_loss():
    with pytest.raises(ucc_safe.PeerError) as caught:
        while True:
            check_sum(count=100_000)
    return caught.value.ranks


@pytest.mark.parametrize("victim", [0, 3])
def test_shrink_after_a_kill(hosts, run_on, victim):
    def body(me):
        check_sum()
        me.meet()
        if me.rank == victim:
            os.kill(os.getpid(), signal.SIGKILL)
        assert sum_until_a_loss() == [victim]
        assert ucc_safe.shrink() == [rank for rank in range(4) if rank != victim]
        check_sum(count=100_000)
        pass_round_a_ring(10)
        return ucc_safe.status()

    for status in filter(None, run_on(hosts(), body, dies=[victim]).values):
        assert (status["engines"]["cpu"], status["declined"]) == (["shm", "ucc"], {})


def test_after_a_partition_only_the_majority_goes_on(hosts, run_on):
    cluster = hosts(3)
    minority, majority = [0, 1], [2, 3, 4]

    def body(me):
        check_sum()
        me.meet()
        if me.rank == 0:
            cluster[0].drop("iifname eth0")
            for host in cluster[1:]:
                host.drop(f"ip saddr {cluster[0].addresses['eth0']}")
        lost = sum_until_a_loss()
        assert lost and set(lost) <= set(majority if me.rank in minority else minority)
        if me.rank in minority:
            with pytest.raises(ucc_safe.PeerError, match="2 of 5 is no majority") as caught:
                ucc_safe.shrink()
            assert caught.value.ranks == majority
        else:
            assert ucc_safe.shrink() == majority
            check_sum(count=100_000)
            assert ucc_safe.status()["engines"]["cpu"] == ["shm", "ucc"]

    run_on(cluster, body, (0, 0, 1, 1, 2), env={"UCC_SAFE_PEER_TIMEOUT": "3"}, limit=40)
