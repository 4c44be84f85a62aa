"""The examples, as their docstrings say to run them."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch._dynamo  # Optimizers import it. Here, forked ranks get it for free.
import torch.distributed as dist
import torch.distributed.fsdp  # noqa: F401

EXAMPLES = Path(__file__).parent.parent / "examples"


def test_groups_of_one_under_torchrun(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--local-addr", "127.0.0.1"]
    result = subprocess.run(
        [*torchrun, "--standalone", "--nproc-per-node", "2", EXAMPLES / "groups_of_one.py"],
        env=os.environ | {"TORCH_UCC_COLL_BACKEND": "xccl", "UCC_SAFE_ENGINES": "ucc"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert result.returncode == 0 and "ucc_safe" not in result.stderr, result.stderr
    assert sorted(result.stdout.splitlines()) == [
        "rank 0: group [0, 1] sums to 6 on ucc",
        "rank 0: group [0] sums to 3 on local",
        "rank 1: group [0, 1] sums to 6 on ucc",
        "rank 1: group [1] sums to 3 on local",
    ]


@pytest.mark.parametrize("example", ["ddp.py", "fsdp2.py"])
def test_three_ranks_learn_what_one_does(run, example):
    def body(me):
        # As torchrun does, with a store on a port that is sure to be free.
        if me.rank == 0:
            store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
            (me.folder / "port").write_text(str(store.port))
        me.meet()
        os.environ.update(
            MASTER_ADDR="127.0.0.1",
            MASTER_PORT=(me.folder / "port").read_text(),
            RANK=str(me.rank),
            WORLD_SIZE=str(me.size),
            TORCHELASTIC_USE_AGENT_STORE="True",
        )
        runpy.run_path(str(EXAMPLES / example), run_name="__main__")
        me.meet()

    alone, together = (
        [float(loss) for loss in re.findall(r"loss (\S+)", run(body, size, init=False).outputs[0])]
        for size in (1, 3)
    )
    assert len(alone) == 5 and alone[-1] < alone[0] / 2
    assert together == pytest.approx(alone, abs=3e-6)
