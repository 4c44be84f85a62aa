"""ucc_safe.elastic keeps the GPU, and commits no garbage."""

import time

import pytest
import torch.distributed as dist

import ucc_safe
from gpu import check_sum, data, expect, keep_stream_busy, needs_gpu, own
from mishaps import die, wait_until
from ucc_safe import elastic

pytestmark = needs_gpu


@pytest.mark.parametrize("warm", [False, True])
def test_a_call_that_is_aborted_is_not_committed(on_gpus, warm):
    """If `warm`, the default group has used the GPU before run() can choose to keep it."""

    def body(me):
        store = dist.FileStore(str(me.folder / "newcomers"), -1)
        if me.rank < 3:
            me.init(world_size=3)
            if warm:
                check_sum()
        else:
            wait_until((me.folder / "fault").exists)
            ucc_safe.join(store)

        def add_up(state):
            if state.step:
                expect(state.total, data(0) + data(1) + data(2))
            while dist.get_world_size() < 3:
                state.commit()
            while state.step < 4:
                x = own()
                if is_fatal := (me.rank, state.step) == (2, 2):
                    keep_stream_busy(60)
                dist.all_reduce(x)
                if is_fatal:
                    time.sleep(0.3)
                    die(me)
                state.total.copy_(x)
                state.step += 1
                state.commit()

        elastic.run(add_up, store)(state := elastic.State(total=own() * 0, step=0))
        expect(state.total, data(0) + data(1) + data(2))
        assert state.total.is_cuda

    on_gpus(body, 4, init=False, dies=[2])
