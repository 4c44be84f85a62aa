"""The entry point, seen from fresh interpreters."""

import os
import subprocess
import sys

import pytest
import torch.distributed as dist

from ranks import check_sum
from ucc_safe import _registration

INIT = 'dist.init_process_group("{}", store=dist.HashStore(), rank=0, world_size=1)'


def python(script, folder, **env):
    result = subprocess.run(
        [sys.executable, "-c", script],
        cwd=folder,
        env=os.environ | env,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_other_jobs_notice_nothing_and_ours_need_no_import(tmp_path):
    script = f"""
import sys, torch, torch.distributed as dist
for backend in ["cpu:gloo", "gloo", None]:
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    assert dist.group.WORLD._get_backend(torch.device("cpu")).name() == "gloo"
    assert dist.group.WORLD.name() == "gloo"
    dist.all_reduce(torch.ones(1), group=dist.new_group())
    dist.barrier()
    dist.destroy_process_group()
assert type(dist.Backend._plugins) is dict
assert dist.get_default_backend_for_device("cpu") == "gloo"
assert dist.get_default_backend_for_device("cuda") == "nccl"
ours = {{name for name in sys.modules if name.startswith("ucc_safe.")}}
assert ours == {{"ucc_safe._registration", "ucc_safe._compat", "ucc_safe._replace"}}, ours

{INIT.format("ucc_safe")}
assert dist.get_backend() == "ucc_safe"
dist.barrier()
"""
    python(script, tmp_path, GLOO_SOCKET_IFNAME="lo")


@pytest.mark.parametrize("autoload", ["0", "1"])
def test_importing_us_before_torch(tmp_path, autoload):
    script = f"""
import sys, ucc_safe
assert "ucc_safe._C" not in sys.modules
import torch.distributed as dist
{INIT.format("ucc_safe")}
assert ucc_safe.status()["engines"]["cpu"] == ["local"]
"""
    python(script, tmp_path, TORCH_DEVICE_BACKEND_AUTOLOAD=autoload)


@pytest.mark.parametrize(
    "name", ["UCC_SAFE", "cpu:ucc_safe", "cpu:ucc_safe,cuda:ucc_safe", "cpu:gloo,cuda:ucc_safe"]
)
def test_other_spellings_of_the_name(run, name):
    def body(me):
        _registration.register()  # Again, as torch 2.14 does.
        store = dist.FileStore(str(me.folder / "keys"), me.size)
        dist.init_process_group(name, store=store, rank=me.rank, world_size=me.size)
        assert dist.group.WORLD.name() != "undefined"
        check_sum()
        check_sum(dist.new_group())
        dist.barrier()
        dist.destroy_process_group()

    assert run(body, init=False, env={"GLOO_SOCKET_IFNAME": "lo"}).outputs == ["", ""]
