"""torch's own ways to train in parallel, each compared with one process."""

import pytest
import torch
import torch._dynamo  # Optimizers import it. Here, forked ranks get it for free.
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close
from torch.utils.data import DataLoader

import ucc_safe
from ranks import check_sum


def make_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(10, 32), nn.Tanh(), nn.Linear(32, 7))


def batches(rank=0, size=1, steps=4):
    generator = torch.Generator().manual_seed(1)
    for _ in range(steps):
        inputs, targets = (torch.randn(24, width, generator=generator) for width in (10, 7))
        yield inputs[rank::size], targets[rank::size]


def train(model, data, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.3)
    for inputs, targets in data:
        optimizer.zero_grad()
        mse_loss(model(inputs).float(), targets).backward()
        optimizer.step()
    return model


def weights(model):
    whole = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
    return torch.cat([p.detach().flatten() for p in whole])


def assert_learned(model, alone=None, tolerance=1e-5):
    alone = train(make_model(), batches()) if alone is None else alone
    assert_close(weights(model), weights(alone), rtol=0, atol=tolerance)


def test_ddp(run, engine):
    def body(me):
        # Only rank 0 starts from the right weights.
        model = DDP(make_model(me.rank), bucket_cap_mb=0.0005, find_unused_parameters=True)
        assert_learned(train(model, batches(me.rank, me.size)))
        return weights(model).tolist()

    first, *others = run(body, 3, engine=engine).values
    assert others == [first, first]


@pytest.mark.parametrize(
    "hook", [default_hooks.fp16_compress_hook, default_hooks.bf16_compress_hook]
)
def test_ddp_with_compression(run, hook):
    def body(me):
        model = DDP(make_model())
        # Without a GPU, DDP refuses any hook that is named bf16_compress_hook.
        model.register_comm_hook(None, lambda state, bucket: hook(state, bucket))
        assert_learned(train(model, batches(me.rank, me.size)), tolerance=1e-3)

    run(body)


def test_ddp_with_powersgd(run, engine):
    def fit(group):
        model = DDP(make_model(), process_group=group)
        state = powerSGD_hook.PowerSGDState(group, 2, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        train(model, batches(group.rank(), group.size(), steps=6))
        assert state.total_numel_after_compression < state.total_numel_before_compression
        return model

    def body(me):
        alone = [dist.new_group([rank]) for rank in range(me.size)][me.rank]
        assert_learned(fit(dist.group.WORLD), fit(alone), 1e-4)

    run(body, engine=engine)


def test_ddp_with_sparse_gradients(run):
    def fit(wrap, rank, size):
        torch.manual_seed(0)
        model = wrap(nn.Sequential(nn.Embedding(50, 10, sparse=True), nn.Linear(10, 7)))
        return train(model, [(x[:, 0].mul(9).abs().long(), y) for x, y in batches(rank, size)])

    run(lambda me: assert_learned(fit(DDP, me.rank, me.size), fit(lambda model: model, 0, 1)), 3)


def test_ddp_with_uneven_inputs(run):
    def body(me):
        model = DDP(make_model())
        with Join([model], divide_by_initial_world_size=False):
            train(model, batches(me.rank, 2, steps=2 + 2 * me.rank))
        seen = [*batches(steps=2), *list(batches(1, 2))[2:]]
        assert_learned(model, train(make_model(), seen))

    run(body)


def test_ddp_with_zero(run):
    def body(me):
        from torch.distributed.optim import ZeroRedundancyOptimizer  # Slow, and it warns.

        model, alone = DDP(make_model()), make_model()
        options = {"lr": 0.3, "momentum": 0.9}
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, **options)
        train(model, batches(me.rank, me.size), optimizer)
        train(alone, batches(), torch.optim.SGD(alone.parameters(), **options))
        assert_learned(model, alone)
        optimizer.consolidate_state_dict(to=1)
        assert me.rank != 1 or len(optimizer.state_dict()["state"]) == 4

    run(body, 3)


def test_ddp_with_dataloader_workers(run, engine):
    def body(me):
        data = list(batches(me.rank, me.size))
        model = DDP(make_model())
        for half in (data[:2], data[2:]):  # Workers are forked, and end, twice.
            train(model, DataLoader(half, batch_size=None, num_workers=2))
        assert_learned(model)

    run(body, engine=engine)


def shard(model, mesh, **options):
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh, **options)
    return model


def test_fsdp2(run, engine):
    def body(me):
        mesh = init_device_mesh("cpu", (me.size,))
        assert_learned(train(shard(make_model(), mesh), batches(me.rank, me.size)))

        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.bfloat16)
        model = shard(make_model(), mesh, mp_policy=policy)
        assert_learned(train(model, batches(me.rank, me.size)), tolerance=3e-3)

        model = shard(make_model(), mesh)
        for layer in (model[0], model[2]):
            layer.set_gradient_divide_factor(2.0 * me.size)  # PREMUL_SUM
        train(model, batches(me.rank, me.size), torch.optim.SGD(model.parameters(), lr=0.6))
        assert_learned(model)

    run(body, 3, engine=engine)


@pytest.mark.parametrize("shape", [(2, 2), (1, 2), (2, 1)], ids=str)
def test_hsdp(run, shape):
    def body(me):
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))
        assert_learned(train(shard(make_model(), mesh), batches(me.rank, me.size)))

    run(body, shape[0] * shape[1])


@pytest.mark.parametrize("replicas", [1, 2])
def test_tensor_parallelism_under_fsdp2(run, replicas):
    def body(me):
        mesh = init_device_mesh("cpu", (replicas, 2), mesh_dim_names=("dp", "tp"))
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        model = fully_shard(parallelize_module(make_model(), mesh["tp"], plan), mesh=mesh["dp"])
        assert_learned(train(model, batches(mesh["dp"].get_local_rank(), replicas)))

    run(body, 2 * replicas)


@pytest.mark.parametrize("schedule", [ScheduleGPipe, Schedule1F1B])
def test_pipeline_parallelism(run, engine, schedule):
    def own_layers(model, rank):
        return model[2:] if rank else model[:2]

    def body(me):
        part = own_layers(make_model(), me.rank)
        steps = schedule(PipelineStage(part, me.rank, 2, torch.device("cpu")), 4, mse_loss)
        optimizer = torch.optim.SGD(part.parameters(), lr=0.3)
        for inputs, targets in batches():
            optimizer.zero_grad()
            steps.step(target=targets) if me.rank else steps.step(inputs)
            optimizer.step()
        assert_learned(part, own_layers(train(make_model(), batches()), me.rank))

    run(body, engine=engine)


def test_a_checkpoint_of_three_ranks_loads_on_two(run, tmp_path):
    def save(me):
        model = shard(make_model(), init_device_mesh("cpu", (me.size,)))
        train(model, batches(me.rank, me.size))
        dcp.save(model.state_dict(), checkpoint_id=tmp_path / "sync")
        group = dist.new_group()
        saving = dcp.async_save(
            model.state_dict(), checkpoint_id=tmp_path / "async", process_group=group
        )
        train(model, batches(me.rank, me.size))
        saving.result()

    def load(me):
        for name in ("sync", "async"):
            model = shard(make_model(seed=5), init_device_mesh("cpu", (me.size,)))
            dcp.load(state := model.state_dict(), checkpoint_id=tmp_path / name)
            model.load_state_dict(state)
            assert_learned(model)

    run(save, 3)
    run(load, 2)


def test_dtensor_moves_between_uneven_shards(run):
    def body(me):
        whole = torch.arange(35.0).view(5, 7)
        rows = distribute_tensor(whole, init_device_mesh("cpu", (me.size,)), [Shard(0)])
        assert torch.equal(rows.redistribute(placements=[Shard(1)]).full_tensor(), whole)
        assert rows.sum().full_tensor() == whole.sum()

    run(body, 3)


def test_functional_collectives(run):
    def body(me):
        world = dist.group.WORLD
        x = torch.arange(4.0) + me.rank
        assert funcol.all_reduce(x, "avg", world).tolist() == [0.5, 1.5, 2.5, 3.5]
        assert funcol.all_gather_tensor(x, 0, world).tolist() == [0, 1, 2, 3, 1, 2, 3, 4]
        assert (
            funcol.reduce_scatter_tensor(x, "sum", 0, world).tolist() == [[1, 3], [5, 7]][me.rank]
        )
        exchanged = funcol.all_to_all_single(x, None, None, world)
        assert exchanged.tolist() == [[0, 1, 1, 2], [2, 3, 3, 4]][me.rank]
        assert funcol.broadcast(x, 1, world).tolist() == [1, 2, 3, 4]
        assert torch.equal(x, torch.arange(4.0) + me.rank)

    run(body)


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_compiled_functional_collectives(run, tmp_path, compiler):
    def step(x):
        share = funcol.reduce_scatter_tensor(x * 2, "sum", 0, dist.group.WORLD)
        gathered = funcol.all_gather_tensor(share + 1, 0, dist.group.WORLD)
        return funcol.all_reduce(gathered, "sum", dist.group.WORLD) - 1

    def body(me):
        compiled = torch.compile(step, backend=compiler, fullgraph=True)
        x = torch.arange(6.0)
        for _ in range(2):
            assert torch.equal(compiled(x * (me.rank + 1)), 12 * x + 1)

    env = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    run(body, env=env, limit=280)


def test_torch_distributed_debug_detail(run):
    def body(me):
        dist.set_debug_level_from_env()
        me.init()
        assert_learned(train(DDP(make_model()), batches(me.rank, me.size)))
        groups = [dist.new_group(ranks) for ranks in ([0, 1], [2])]
        # Messages must not put the ranks' sequence numbers out of step.
        if me.rank < 2:
            dist.recv(torch.zeros(1), 0) if me.rank else dist.send(torch.ones(1), 1)
        check_sum(groups[me.rank // 2])
        check_sum()
        assert ucc_safe.status()["engines"]["cpu"] == ["shm"]
        dist.destroy_process_group()

    run(body, 3, init=False, env={"TORCH_DISTRIBUTED_DEBUG": "DETAIL", "GLOO_SOCKET_IFNAME": "lo"})
