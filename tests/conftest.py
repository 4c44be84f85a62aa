import itertools
import os

import pytest
import torch

from ranks import run_ranks

# A pool of compute threads would not survive the forks.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(autouse=True)
def _keep_dumps_out_of_home(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TORCH_FR_DUMP_TEMP_FILE", f"{tmp_path_factory.getbasetemp()}/trace_")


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
