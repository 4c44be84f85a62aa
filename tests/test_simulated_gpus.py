"""Runs the GPU tests on the simulation, which must be loaded before Python starts."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gpu import GPUS

TESTS = Path(__file__).parent
FILES = sorted([*TESTS.glob("gpu/test_*.py"), *TESTS.glob("cudasim/test_*.py")])


@pytest.mark.slow
@pytest.mark.skipif(GPUS > 0, reason="there are GPUs, on which those tests run directly")
@pytest.mark.skipif(
    not (torch.version.cuda or "").startswith("13."), reason="it needs a CUDA 13 build of torch"
)
@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_on_the_simulation(file, monkeypatch):
    monkeypatch.setenv("PYTHON", sys.executable)
    command = [TESTS / "cudasim" / "run", sys.executable, "-m", "pytest", "-q", "-n", "3", file]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout[-20_000:]
