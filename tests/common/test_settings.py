"""The UCC_SAFE_* variables."""

import os
import subprocess

import pytest
import torch
import torch.distributed as dist

import ucc_safe
from ranks import check_sum


@pytest.mark.parametrize(
    ("name", "value", "good"),
    [
        ("UCC_SAFE_ENGINES", "shm,mpi", "shm, nccl, xccl, ucc, gloo"),
        ("UCC_SAFE_ENGINES", ",", "shm, nccl, xccl, ucc, gloo"),
        ("UCC_SAFE_CHECKS", "2", "0, false"),
        ("UCC_SAFE_PEER_TIMEOUT", "-1", "number of seconds"),
        ("UCC_SAFE_PEER_TIMEOUT", "nan", "number of seconds"),
        ("UCC_SAFE_STALL_WARNING", "5 min", "number of seconds"),
        ("UCC_SAFE_TIMEOUT", "soon", "number of seconds"),
        ("UCC_SAFE_NONFINITE", "1", "off or raise"),
        ("UCC_SAFE_LOG", "loud", "error, warning, info, debug"),
        ("UCC_SAFE_LOG", "\udcff", "error, warning, info, debug"),
        ("UCC_SAFE_INTERFACE", "x" * 5000, "at most"),
    ],
    ids=lambda text: ascii(text[:24]),
)
def test_a_bad_value_is_an_error_that_lists_the_good_ones(run, name, value, good):
    def body(me):
        store = dist.FileStore(str(me.folder / "keys"), me.size)
        with pytest.raises(ValueError, match=f"{name} is .* but must be .*{good}"):
            me.init(store=store)
        del os.environ[name]
        me.init(store=store)
        check_sum()

    run(body, env={name: value}, init=False)


def test_an_interface_that_does_not_exist_is_named(run):
    def body(me):
        with pytest.raises((ValueError, ucc_safe.BootstrapError), match="nonesuch"):
            me.init()

    run(body, env={"UCC_SAFE_INTERFACE": "nonesuch"}, init=False)


def test_the_interface_may_be_chosen(run, engine):
    def body(me):
        check_sum()
        return ucc_safe.status()["interface"]

    assert run(body, engine=engine, env={"UCC_SAFE_INTERFACE": " lo "}).values == ["lo", "lo"]


def test_case_and_spaces_do_not_matter_and_order_does(run):
    def body(me):
        os.environ["UCC_SAFE_ENGINES"] = ["gloo,shm", "  GLOO , Shm ,gloo"][me.rank]
        os.environ["UCC_SAFE_CHECKS"] = ["", " True "][me.rank]
        os.environ["UCC_SAFE_PEER_TIMEOUT"] = ["0", " 30.5 S"][me.rank]
        me.init()
        check_sum()
        return ucc_safe.status()["engines"]["cpu"]

    assert run(body, init=False).values == [["gloo"], ["gloo"]]


def test_settings_are_read_once_for_the_job(run):
    def body(me):
        os.environ["UCC_SAFE_ENGINES"] = ["gloo", "nonsense"][me.rank]
        return ucc_safe.status(dist.new_group())["engines"]["cpu"]

    assert run(body).values == [["shm"], ["shm"]]


@pytest.mark.parametrize(
    ("name", "value"), [("UCC_SAFE_ENGINES", "gloo"), ("UCC_SAFE_CHECKS", "0")]
)
def test_a_rank_that_disagrees_is_named(run, name, value):
    def body(me):
        if me.rank == 1:
            os.environ[name] = value
        with pytest.raises(ucc_safe.BootstrapError, match=f"rank 1: .*{name}={value}") as caught:
            me.init()
        assert caught.value.ranks == [1]

    run(body, 3, init=False)


def test_engines_that_serve_no_cpu_tensors_are_an_error(run):
    def body(me):
        with pytest.raises(ValueError, match="UCC_SAFE_ENGINES names no engine for CPU tensors"):
            check_sum()
        dist.barrier()

    run(body, engine="nccl")


@pytest.mark.parametrize("checks", ["0", "1"])
def test_only_checks_notice_calls_that_differ(run, engine, checks):
    def body(me):
        # The same bytes, so that nothing but a fingerprint can tell.
        tensor = torch.full((4,), me.rank, dtype=[torch.int32, torch.float32][me.rank])
        try:
            dist.broadcast(tensor, 0)
        except ucc_safe.MismatchError:
            return "noticed"
        return tensor.tolist()

    outcome = run(body, engine=engine, env={"UCC_SAFE_CHECKS": checks})
    assert outcome.values == ["noticed" if checks == "1" else [0, 0, 0, 0]] * 2


def test_children_inherit_an_unchanged_environment(run, engine):
    def body(me):
        before = subprocess.check_output(["env", "-0"])
        me.init()
        check_sum()
        assert subprocess.check_output(["env", "-0"]) == before

    run(body, engine=engine, init=False)


@pytest.mark.parametrize("name", ["UCC_SAFE_LOG", "UCC_SAFE_REPLACE"])
def test_a_rank_may_correct_a_setting_and_try_again(run, name):
    def body(me):
        store = dist.FileStore(str(me.folder / "store"), -1)
        if me.rank == 1:
            os.environ[name] = "bad"
            with pytest.raises(ValueError, match=name):
                me.init(store=store)
            del os.environ[name]
        me.init(store=store)
        check_sum()

    run(body, init=False)
