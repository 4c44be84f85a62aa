"""The vote on engines, and what is printed."""

import ctypes
import os

import pytest
import torch
import torch.distributed as dist

import ucc_safe
from ranks import check_sum
from ucc_safe import _native


def replace_libucc(path):
    libraries = [*_native.ucc_libraries()[:-1], str(path)]
    _native.ucc_libraries = lambda: libraries


def remove_library(me):
    replace_libucc(me.folder / "libucc.so.1")


def damage_library(me):
    (me.folder / "libucc.so.1").write_bytes(b"not a library" * 100)
    remove_library(me)


def setting(name, value):
    return lambda me: os.environ.update({name: value})


BREAKAGES = {
    "absent library": (remove_library, "cannot load"),
    "damaged library": (damage_library, "cannot load"),
    "no collective layer": (setting("UCC_CLS", "nonesuch"), "its settings of UCC"),
    "no team layer": (setting("UCC_TLS", "self"), "its settings of UCC"),
    "no transport": (setting("UCX_TLS", "nonesuch"), "starting UCX failed"),
    "no collectives": (setting("UCC_TL_UCP_TUNE", "0"), "its settings of UCC"),
    "smaller segments": (setting("UCX_TCP_RX_SEG_SIZE", "64k"), "its settings of UCC and UCX"),
    "longer queues": (setting("UCX_MM_FIFO_SIZE", "1024"), "its settings of UCC and UCX"),
}


@pytest.mark.parametrize("env", [{"UCX_TCP_RX_SEG_SIZE": "64k"}, {"UCX_TCP_TX_SEG_SIZE": "1M"}])
def test_one_segment_size_set_on_all_ranks_keeps_ucc(run, env):
    run(lambda me: check_sum(count=1_000_000), engine="ucc", env=env | {"UCX_TLS": "tcp,self"})


@pytest.mark.parametrize(
    "setting",
    ["UCX_TLS=tcp,self", "UCX_TLS=sm,tcp", "UCX_RNDV_SCHEME=put_zcopy", "UCX_MAX_RMA_RAILS=1"],
)
def test_a_rank_that_overrides_our_tuning_still_works_with_the_others(run, setting):
    def body(me):
        if me.rank == 1:
            os.environ.update([setting.split("=")])
        me.init()
        for count in [2] * 300 + [5_000, 1_000_000]:
            check_sum(count=count)

    run(body, 3, engine="ucc", init=False)


def use_and_destroy(me):
    """Returns the status of the default group and of another, and what went to stdout."""
    stdout = me.folder / f"stdout{me.rank}"
    os.dup2(os.open(stdout, os.O_WRONLY | os.O_CREAT), 1)
    me.init()
    groups = [dist.group.WORLD, dist.new_group()]
    for group in groups:
        check_sum(group, 300_000)
        send = dist.isend(torch.ones(100_000), (me.rank + 1) % me.size, group)
        dist.recv(received := torch.zeros(100_000), group=group)
        send.wait()
        assert received.eq(1).all()
    statuses = [ucc_safe.status(group) for group in groups]
    dist.destroy_process_group()
    me.meet()
    # What exit does: it releases the engines that peers have left, and flushes C's buffers.
    _native.load().close_all_groups("")
    ctypes.CDLL(None).fflush(None)
    return statuses, stdout.read_text()


@pytest.mark.parametrize("breakage", BREAKAGES)
def test_ucc_broken_on_one_rank_moves_all_to_gloo_with_one_warning(run, breakage):
    spoil, reason = BREAKAGES[breakage]

    def body(me):
        if me.rank == 1:
            spoil(me)
        return use_and_destroy(me)

    outcome = run(body, 3, engine="ucc,gloo", init=False)
    for statuses, stdout in outcome.values:
        assert stdout == ""
        for status in statuses:
            assert status["engines"]["cpu"] == ["gloo"]
            assert status["declined"]["ucc"].startswith(f"rank 1: {reason}")
            assert list(status["calls"]) == ["gloo"]
    (warning,) = "".join(outcome.outputs).splitlines()
    assert f"warning: using gloo, because ucc was declined by rank 1: {reason}" in warning


def test_a_value_that_ucc_rejects_is_quoted_in_the_warning_and_not_on_stdout(run):
    outcome = run(use_and_destroy, engine="ucc,gloo", env={"UCC_CLS": "nonesuch"}, init=False)
    assert [stdout for _, stdout in outcome.values] == ["", ""]
    (warning,) = "".join(outcome.outputs).splitlines()
    assert "using gloo" in warning and "cannot start UCC" in warning and "nonesuch" in warning


def test_ucc_alone_means_ucc_or_an_error(run):
    def body(me):
        if me.rank == 1:
            remove_library(me)
        with pytest.raises(ucc_safe.BootstrapError, match="rank 1: cannot load") as caught:
            me.init()
        assert caught.value.ranks == [1] and not dist.is_initialized()

    run(body, 3, engine="ucc", init=False)


def test_a_group_without_the_broken_rank_keeps_ucc(run):
    def body(me):
        if me.rank == 1:
            remove_library(me)
        me.init()
        group = dist.new_group([0, 2])
        if me.rank != 1:
            check_sum(group)
            dist.recv(torch.zeros(1), 0, group) if me.rank else dist.send(torch.ones(1), 2, group)
            assert ucc_safe.status(group)["engines"]["cpu"] == ["ucc"]

    run(body, 3, engine="ucc,gloo", init=False)


def test_one_host_needs_no_ucc(run):
    def body(me):
        remove_library(me)
        return use_and_destroy(me)[0][0]["engines"]["cpu"]

    outcome = run(body, init=False)
    assert outcome.values == [["shm"], ["shm"]] and outcome.outputs == ["", ""]


def test_a_device_that_does_not_exist_leaves_ucc_on_tcp(run):
    outcome = run(use_and_destroy, engine="ucc", env={"UCX_NET_DEVICES": "nonesuch"}, init=False)
    for (status, _), stdout in outcome.values:
        assert status["engines"]["cpu"] == ["ucc"] and stdout == ""
    (warning,) = "".join(outcome.outputs).splitlines()
    assert "using ucc over tcp" in warning


def test_a_long_list_of_devices_is_not_cut_short(run):
    def body(me):
        check_sum()
        assert ucc_safe.status()["declined"] == {}

    devices = ",".join([*(f"mlx5_{card}:1" for card in range(40)), "lo"])
    run(body, engine="ucc", env={"UCX_NET_DEVICES": devices, "UCX_TLS": "tcp"})


@pytest.mark.parametrize(
    ("engine", "env"),
    [
        ("shm", {}),
        ("gloo", {}),
        ("ucc", {}),
        ("ucc", {"UCX_TLS": "tcp,self"}),
        ("ucc", {"UCX_TLS": "cma,self"}),
        ("ucc", {"UCX_TLS": "^sm"}),
    ],
    ids=str,
)
def test_success_is_silent(run, engine, env):
    outcome = run(use_and_destroy, 3, engine=engine, env=env, init=False)
    assert outcome.outputs == [""] * 3
    for statuses, stdout in outcome.values:
        assert stdout == ""
        assert all(s["engines"]["cpu"] == [engine] and not s["declined"] for s in statuses)


def test_even_the_debug_log_keeps_off_stdout(run, engine):
    outcome = run(use_and_destroy, engine=engine, env={"UCC_SAFE_LOG": "debug"}, init=False)
    assert [stdout for _, stdout in outcome.values] == ["", ""]
    assert f'group "default_pg" is using {engine}' in outcome.outputs[1]
