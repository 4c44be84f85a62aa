"""Frameworks, unmodified, on two ranks. The scripts in frameworks/ compare with one process.

A test skips if its framework is not installed. docs/frameworks.md lists what has been run.
"""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gpu import GPUS

pytestmark = [pytest.mark.slow, pytest.mark.timeout(0)]  # Each launch has its own limit.

HERE = Path(__file__).parent
TWO_RANKS = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
UCC_SAFE_RUN = ["-m", "ucc_safe", "run", *TWO_RANKS]
TORCHRUN = ["-m", "torch.distributed.run", *TWO_RANKS]


@pytest.fixture
def launch(tmp_path):
    def launch(framework, launcher, *options, device="cpu", ranks=2, **variables):
        if importlib.util.find_spec(framework) is None:
            pytest.skip(f"{framework} is not installed")
        command = [
            sys.executable,
            *launcher,
            HERE / "frameworks" / f"with_{framework}.py",
            *options,
        ]
        variables |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        variables |= {"UCC_SAFE_INTERFACE": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        if device == "cpu":
            variables["CUDA_VISIBLE_DEVICES"] = ""
        elif GPUS == 0 and (torch.version.cuda or "").startswith("13."):
            command.insert(0, HERE.parent / "cudasim" / "run")
            variables |= {"PYTHON": sys.executable, "TORCHDYNAMO_DISABLE": "1"}
        elif GPUS < 2:
            pytest.skip("it needs two GPUs, or a CUDA 13 build of torch to simulate them")
        result = subprocess.run(
            ["timeout", "--kill-after=10", "600", *command],  # This ends the ranks too.
            cwd=tmp_path,
            env=os.environ | variables,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0 and "[ucc_safe" not in result.stderr, result.stderr
        assert result.stdout.count("the script has finished") == ranks, result.stdout

    return launch


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("framework", ["accelerate", "transformers", "deepspeed"])
def test_under_our_launcher(launch, framework, device):
    launch(framework, UCC_SAFE_RUN, device=device)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_lightning_starts_its_own_ranks(launch, device):
    launch("lightning", [], device=device, UCC_SAFE_REPLACE="nccl,gloo")


def test_megatron(launch):
    launch("megatron", TORCHRUN, device="cuda", UCC_SAFE_REPLACE="nccl,gloo")


@pytest.mark.skipif(torch.__version__ < "2.15", reason="torchtitan needs a newer torch")
def test_torchtitan(launch):
    launch("torchtitan", [*TORCHRUN[:-1], "1"], "--layout=alone", device="cuda", ranks=1)
    for layout in ("fsdp", "tensor", "pipeline"):
        launch("torchtitan", UCC_SAFE_RUN, f"--layout={layout}", device="cuda")


@pytest.mark.parametrize("framework", ["accelerate", "transformers", "lightning"])
def test_a_script_may_name_the_backend(launch, framework):
    launch(framework, [] if framework == "lightning" else TORCHRUN, "--backend=ucc_safe")
