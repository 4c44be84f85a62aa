"""ucc_safe.assert_same."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import ucc_safe
from ranks import check_sum


def differs(ranks, model, group=None):
    with pytest.raises(ucc_safe.MismatchError) as caught:
        ucc_safe.assert_same(model, group)
    assert caught.value.ranks == ranks
    return str(caught.value)


def test_one_bit_of_a_parameter_or_a_buffer(run):
    def body(me):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(700, 700), torch.nn.BatchNorm1d(700))
        random_state = torch.get_rng_state()
        ucc_safe.assert_same(model)
        assert torch.get_rng_state().equal(random_state)
        model[1].running_var[7] += me.rank == 2
        ucc_safe.assert_same(model, buffers=False)
        assert "1.running_var has other values on rank 2" in differs([2], model)
        model[0].weight.data.view(torch.int32)[699, 698] ^= me.rank == 0
        assert "0.weight has other values on rank 0" in differs([0, 2], model)
        pair = dist.new_group([1, 2])
        if me.rank > 0:
            assert "weight" not in differs([1, 2], model, pair)
        check_sum()

    run(body, 3)


def test_every_bit_counts_and_strides_do_not(run):
    def body(me):
        for dtype in (torch.uint8, torch.bfloat16, torch.float64, torch.complex64):
            for bit in range(0, 8 * dtype.itemsize, 7):
                x = torch.zeros(3, dtype=dtype)
                x.view(torch.uint8)[bit // 8] ^= (me.rank == 1) << bit % 8
                differs([1], {"x": x})
        differs([1], {"signs": torch.full((2,), -0.0 if me.rank == 1 else 0.0)})
        differs([1], {"swapped": torch.tensor([1, 2] if me.rank == 1 else [2, 1])})
        differs([1], {"sparse": torch.eye(3).roll(int(me.rank == 1), 0).to_sparse()})
        grid = torch.arange(6.0).view(2, 3)
        same = {
            "strided": grid.t().contiguous().t() if me.rank else grid,
            "element": grid[:1, 1],
            "nan": torch.tensor(float("nan")),
            "empty": torch.ones(0),
            "flags": grid > 2,
            "meta": torch.ones(3, device="meta"),
        }
        ucc_safe.assert_same(dict(reversed(same.items())) if me.rank else same)
        ucc_safe.assert_same(torch.nn.LazyLinear(3))

    run(body, 3)


def test_other_shapes_and_names(run):
    def body(me):
        x = torch.zeros(6)
        message = differs([1], {"a": x.view(2, 3), "b": x} if me.rank == 1 else {"a": x})
        assert "a is float32[2, 3] on rank 1, and float32[6] elsewhere" in message
        assert "b is float32[6] on rank 1, and absent elsewhere" in message
        with pytest.raises(TypeError):
            ucc_safe.assert_same([x])

    run(body, 3)


def test_shards_are_compared_with_their_replicas(run):
    def body(me):
        mesh = init_device_mesh("cpu", (2, 2))
        x = distribute_tensor(torch.arange(5.0), mesh, [Replicate(), Shard(0)])
        ucc_safe.assert_same({"x": x})
        x.to_local()[0] += me.rank == 3
        differs([1, 3], {"x": x})

    run(body, 4)


def test_other_placements(run):
    def body(me):
        mesh, is_odd = init_device_mesh("cpu", (3,)), me.rank == 1
        whole = DTensor.from_local(torch.ones(3), mesh, [Replicate()])
        sharded = DTensor.from_local(torch.ones(1), mesh, [Shard(0)])
        message = differs([1], {"x": sharded if is_odd else whole})
        assert "x is float32[3] Shard(dim=0) over 3 on rank 1, and float32[3] elsewhere" in message
        ucc_safe.assert_same({"x": torch.ones(3) if is_odd else whole})
        differs([1], {"x": torch.zeros(3) if is_odd else whole})

    run(body, 3)


def test_assert_same_is_not_paired_with_a_call_of_the_program(run):
    def body(me):
        sizes = list(torch.zeros(2, 1, dtype=torch.int64))
        with pytest.raises(ucc_safe.MismatchError):
            dist.all_gather(sizes, torch.tensor([32])) if me.rank else ucc_safe.assert_same({})

    run(body)
