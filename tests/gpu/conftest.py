import os

import pytest
import torch

from gpu import GPUS, check_sum


@pytest.fixture
def on_gpus(run):
    """Calls body(me) on each rank, in a group that has made one collective unless `warm` is off.

    With `init` off, the body makes the group. Ranks share the GPUs if there are too few.
    """

    def on_gpus(body, size=2, *, init=True, warm=True, timeout=60, limit=80, **options):
        def start(me):
            if size > GPUS:
                os.environ.update(NCCL_HOSTID=f"rank{me.rank}", NCCL_SOCKET_IFNAME="lo")
            torch.cuda.set_device(me.rank % GPUS)
            if init:
                me.init(timeout)
            if init and warm:
                check_sum()
                me.meet()
            return body(me)

        return run(start, size, init=False, limit=limit, **options)

    return on_gpus
