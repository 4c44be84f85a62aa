import itertools
import os

import pytest
import torch

import device
from ranks import run_ranks

# A pool of compute threads would not survive the forks.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture
def run(tmp_path):
    """run(body, size, engine=..., env=..., init=..., dies=..., limit=...); see run_ranks."""
    numbers = itertools.count()

    def run(body, size=2, *, engine=None, env=None, **options):
        folder = tmp_path / f"ranks{next(numbers)}"
        folder.mkdir()
        engines = {"UCC_SAFE_ENGINES": engine} if engine else {}
        return run_ranks(body, size, folder, env=engines | (env or {}), **options)

    return run


@pytest.fixture(params=["shm", "ucc", "gloo"])
def engine(request):
    return request.param


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    """The test device, built once for all workers."""
    folder = tmp_path_factory.getbasetemp()
    return device.build(folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder)


@pytest.fixture
def on_device(run, library):
    """Calls body(me, gpu) on each rank, on a device that has the engines named in `route`.

    `stand_in` gives each rank's options for use_stand_in, and `no_ucc` why it lacks UCC.
    """

    def on_device(
        body,
        size=2,
        route="nccl",
        *,
        stand_in=lambda me: {},
        no_ucc=lambda me: "",
        timeout=30,
        **options,
    ):
        def start(me):
            gpu = device.install(library)
            if "nccl" in route:
                device.use_stand_in(gpu, me, **stand_in(me))
            if "ucc" in route:
                device.use_ucc(no_ucc(me))
            me.init(timeout)
            return body(me, gpu)

        return run(start, size, init=False, **options)

    return on_device
