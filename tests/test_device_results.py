"""Device tensors get the right answers, on the test device: real UCC, and a stand-in NCCL."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import ucc_safe
from device.calls import down, engines, every_collective, up, warm_up
from ucc_safe import _backend


@pytest.mark.parametrize(
    ("route", "size", "expected"),
    [
        ("staged", 3, ["shm"]),
        ("nccl", 3, ["nccl", "shm"]),
        ("ucc", 3, ["ucc", "shm"]),
        ("ucc and nccl", 2, ["ucc", "nccl", "shm"]),
        ("ucc and nccl", 1, ["local"]),
    ],
)
def test_every_call_gives_what_it_gives_on_the_cpu(on_device, route, size, expected):
    def body(me, gpu):
        for strided in [False, True]:
            wanted = every_collective(me, torch.clone, strided)
            torch.testing.assert_close(every_collective(me, up, strided), wanted)
        assert engines() == expected
        calls = ucc_safe.status()["calls"]
        assert (calls.get("nccl", 0) > 60) == (expected[0] == "nccl")
        assert (calls.get("ucc on fake", 0) > 60) == (expected[0] == "ucc")

    on_device(body, size, route)


@pytest.mark.parametrize(
    "env", [{"UCC_SAFE_ENGINES": "ucc"}, {"UCC_SAFE_ENGINES": "nccl,gloo", "UCC_SAFE_CHECKS": "0"}]
)
def test_other_settings(on_device, env):
    def body(me, gpu):
        wanted = every_collective(me, torch.clone, False)
        torch.testing.assert_close(every_collective(me, up, False), wanted)
        assert engines() == env["UCC_SAFE_ENGINES"].split(",")

    on_device(body, route="ucc and nccl", env=env)


def test_ucc_reduces_a_large_tensor_in_pieces_and_rounds_once(on_device):
    def body(me, gpu):
        count = 17 * 2**20 + 1
        halves = [
            torch.rand(count, generator=torch.manual_seed(rank)).bfloat16() for rank in range(3)
        ]
        x = up(halves[me.rank])
        dist.all_reduce(x)
        assert down(x).equal(sum(half.float() for half in halves).bfloat16())

    on_device(body, 3, "ucc")


def test_a_long_transfer_that_moves_does_not_time_out(on_device):
    def body(me, gpu):
        warm_up(me)
        tensors = [up([1.0, 2.0]) for _ in range(30)]
        backend = _backend.find(None)
        backend._set_default_timeout(timedelta(seconds=2))
        gpu.slow_down_backend_copies(100)
        backend.allreduce_coalesced(tensors).wait()
        assert [down(x).tolist() for x in tensors] == [[2.0, 4.0]] * 30

    on_device(body, route="ucc")


@pytest.mark.parametrize("size", [1, 2])
def test_sparse(on_device, size):
    def body(me, gpu):
        x = gpu.make_sparse(up([[me.rank + 1, 0]]), up([1.0, 2.0]), [4])
        _backend.find(None).allreduce([x]).wait()
        indices, values = (down(part).tolist() for part in gpu.sparse_parts(x))
        assert (indices, values) == ([list(range(size + 1))], [2.0 * size] + [1.0] * size)

    on_device(body, size)
