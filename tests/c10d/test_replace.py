"""UCC_SAFE_REPLACE: scripts that ask for another backend."""

import pytest
import torch
import torch.distributed as dist

import ucc_safe
from mishaps import die, sum_for_ever
from ranks import check_sum
from ucc_safe._replace import replacement


def init(me, backend, **options):
    dist.init_process_group(
        backend, f"file://{me.folder}/store", rank=me.rank, world_size=me.size, **options
    )


@pytest.mark.parametrize(
    ("setting", "requested", "created"),
    [
        ("", "gloo", "gloo"),
        ("", "undefined", "undefined"),
        ("nccl", "gloo", "gloo"),
        ("nccl", "undefined", "ours"),
        (" NCCL, Gloo,", "gloo", "ours"),
        ("nccl gloo", "cpu:gloo,cuda:nccl", "ours"),
        ("nccl", "cpu:gloo,cuda:nccl", "cpu:gloo,cuda:ours"),
        ("nccl,gloo", "fake", "fake"),
    ],
)
def test_which_requests_are_replaced(monkeypatch, setting, requested, created):
    monkeypatch.setenv("UCC_SAFE_REPLACE", setting)
    assert replacement(requested, "ours") == created


@pytest.mark.parametrize("backend", ["gloo", "nccl", "cpu:gloo,cuda:nccl", None])
def test_groups_are_ours_under_the_name_that_was_asked_for(run, backend):
    def body(me):
        init(me, backend)
        groups = [None, dist.new_group(), dist.new_group(backend="gloo")]
        names = [backend or "undefined"] * 2 + ["gloo"]
        assert [dist.get_backend(group) for group in groups] == names
        for group in groups:
            check_sum(group)
            assert ucc_safe.status(group)["calls"] == {"shm": 1}
        with pytest.raises(ucc_safe.MismatchError):
            dist.all_reduce(torch.ones(4 + me.rank))
        dist.destroy_process_group()

    assert not any(run(body, init=False, env={"UCC_SAFE_REPLACE": "nccl,gloo"}).outputs)


def test_only_the_named_backend_is_replaced(run):
    def body(me):
        init(me, "cpu:gloo,cuda:nccl")
        check_sum()
        assert dist.get_backend() == dist.get_backend_config() == "cpu:gloo,cuda:nccl"
        return [dist.group.WORLD._get_backend(torch.device(one)).name() for one in ("cpu", "cuda")]

    env = {"UCC_SAFE_REPLACE": "nccl", "GLOO_SOCKET_IFNAME": "lo"}
    assert run(body, init=False, env=env).values == [["gloo", "ucc_safe"]] * 2


def test_a_replaced_job_shrinks(run):
    def body(me):
        init(me, "gloo")
        me.meet()
        if me.rank == 2:
            die(me)
        with pytest.raises(ucc_safe.PeerError):
            sum_for_ever()
        assert ucc_safe.shrink() == [0, 1] and dist.get_backend() == "gloo"
        check_sum()

    run(body, 3, init=False, env={"UCC_SAFE_REPLACE": "gloo"}, dies=[2])


def test_a_bad_value_is_refused(run):
    def body(me):
        with pytest.raises(ValueError, match=r"UCC_SAFE_REPLACE is '1', but must be .* nccl, gloo"):
            init(me, "gloo")

    run(body, 1, init=False, env={"UCC_SAFE_REPLACE": "1"})


@pytest.mark.skipif(torch.__version__ < "2.16", reason="torch refuses a CPU as device_id")
def test_a_cpu_as_device_id(run):
    def body(me):
        init(me, "gloo", device_id=torch.device("cpu:0"))
        check_sum()
        check_sum(dist.new_group())
        assert ucc_safe.status()["calls"] == {"shm": 1}

    run(body, init=False, env={"UCC_SAFE_REPLACE": "gloo"})
