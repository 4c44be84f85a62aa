"""Slow devices, deadlocks between streams, and NaNs on a GPU."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import ucc_safe
from gpu import check_sum, keep_stream_busy, needs_gpu, on_hardware, own

pytestmark = needs_gpu


def test_a_slow_device_is_named_though_no_host_waits_in_a_call(on_gpus):
    def body(me):
        x, agreed = own(), torch.tensor(False)
        while not agreed:
            for _ in range(20):
                keep_stream_busy(0.04 if me.rank == 1 else 0.02)
                dist.all_reduce(x)
                torch.cuda.synchronize()
            agreed = torch.tensor(ucc_safe.status()["slow"] == [1])
            dist.all_reduce(agreed, dist.ReduceOp.MIN)

    assert ") is slow" in on_gpus(body, 3, limit=40).outputs[0]


@pytest.mark.parametrize("calls", [1, 2], ids=["hosts disagree", "only the streams wait"])
def test_a_cycle_between_streams_is_warned_of_and_named_in_the_timeout(on_gpus, calls):
    def body(me):
        groups = [dist.new_group(group_desc=name) for name in ("tp", "dp")]
        for group in groups:
            check_sum(group)
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=6), group)
        x = own()
        me.meet()
        for group in [groups[me.rank], groups[1 - me.rank]][:calls]:
            dist.all_reduce(x, group=group)
        with pytest.raises(RuntimeError):
            torch.cuda.synchronize()
        time.sleep(0.5)

    for output in on_gpus(body).outputs:
        warning, error = output.split("error: CollectiveTimeoutError")
        for text in (warning, error):
            assert "deadlock: ranks 0 and 1 wait for each other" in text
            assert '"tp"' in text and '"dp"' in text


def test_a_device_that_is_only_late_causes_no_warning(on_gpus):
    def body(me):
        check_sum(other := dist.new_group())
        keep_stream_busy(4 * me.rank)
        dist.all_reduce(own(), group=other)
        check_sum()

    assert on_gpus(body).outputs == ["", ""]


@on_hardware
def test_a_nan_is_refused_and_the_device_stays_usable(on_gpus):
    def body(me):
        x = own()
        x[5] = float("nan") if me.rank == 1 else 0
        with pytest.raises(ucc_safe.Error, match="rank 1 has NaN at index 5"):
            dist.all_reduce(x)
        check_sum()

    on_gpus(body, env={"UCC_SAFE_NONFINITE": "raise"})
