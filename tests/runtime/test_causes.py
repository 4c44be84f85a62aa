"""Peers hear why a rank failed, and not only what followed from it."""

import os
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import ucc_safe
from mishaps import later, wait_until
from ranks import check_sum


def heard(me, kind, call=check_sum):
    with pytest.raises(kind) as caught:
        call()
    assert 1 in caught.value.ranks
    (me.folder / "heard").touch()
    return str(caught.value)


def mismatched_barrier():
    with pytest.raises(ucc_safe.MismatchError):
        dist.barrier()


@pytest.mark.parametrize(
    ("handler", "kind"),
    [
        (lambda: dist.group.WORLD.abort(), ucc_safe.AbortedError),
        (mismatched_barrier, ucc_safe.MismatchError),
        (dist.destroy_process_group, ucc_safe.PeerError),
    ],
    ids=["abort", "collective", "destroy"],
)
def test_an_exception_that_is_being_handled(run, handler, kind):
    def body(me):
        if me.rank == 0:
            return heard(me, kind)
        try:
            {}["vocabulary"]
        except KeyError:
            handler()

    assert "KeyError: 'vocabulary'" in run(body).values[0]


def test_an_exception_from_a_signal_handler_inside_a_call(run):
    def give_up(*_):
        raise TimeoutError("the time slice is over")

    def body(me):
        if me.rank == 0:
            me.meet()
            return heard(me, ucc_safe.AbortedError, lambda: [check_sum(), check_sum()])
        signal.signal(signal.SIGUSR1, give_up)
        later(0.2, os.kill, os.getpid(), signal.SIGUSR1)
        with pytest.raises(TimeoutError):
            check_sum()
        me.meet()

    assert "the time slice is over" in run(body).values[0]


def test_a_timeout_quotes_the_refusal_and_finds_the_stack_among_many_threads(run):
    def sulk(me):
        wait_until((me.folder / "heard").exists)

    def body(me):
        me.meet()
        me.init(timeout=2)
        if me.rank == 0:
            return heard(me, ucc_safe.CollectiveTimeoutError)
        for _ in range(150):
            threading.Thread(target=time.sleep, args=(60,), daemon=True).start()
        with pytest.raises(ValueError):
            dist.all_reduce(torch.ones(5), dist.ReduceOp.BAND)
        sulk(me)

    message = run(body, init=False).values[0]
    assert "in sulk" in message and "Its next call was refused" in message


def test_a_quoted_exception_has_no_control_characters(run):
    def body(me):
        if me.rank == 0:
            return heard(me, ucc_safe.PeerError)
        sys.excepthook(OSError, OSError("größe\x1b[1A\r\x9b2K\x08"), None)

    assert r"größe\x1b[1A\x0d\x9b2K\x08" in run(body).values[0]


def test_debug_level_detail_puts_no_wrapper_in_front(run):
    def body(me):
        if me.rank == 1:
            dist.set_debug_level(dist.DebugLevel.DETAIL)
        me.init()
        check_sum()
        return heard(me, ucc_safe.MismatchError, lambda: check_sum(count=5 + me.rank))

    assert "6 x float32" in run(body, init=False).values[0]


def test_an_unknown_setting_gets_the_nearest_name(run):
    def body(me):
        with pytest.warns(UserWarning, match="'UCC_SAFE_ENGINE'; the nearest is UCC_SAFE_ENGINES"):
            me.init()

    run(body, 1, init=False, env={"UCC_SAFE_ENGINE": "gloo"})
