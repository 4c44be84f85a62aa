import os
import zlib

import torch
import torch.distributed as dist

from common import RATE, STEPS, check_groups, run

# Megatron-Core 0.16 reads this name, which torch 2.16 has dropped, and then never calls it.
if not hasattr(torch.jit, "script"):
    torch.jit.script = None

from megatron.core import parallel_state
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig

LENGTH, VOCABULARY = 8, 32
TOKENS = torch.randint(VOCABULARY, (4, LENGTH + 1), generator=torch.Generator().manual_seed(1))
# With a large epsilon, Adam's step depends on the size of a gradient and not on its rounding.
EPSILON = 1.0


def shards(model):
    return [one for one in model.sharded_state_dict().values() if isinstance(one, ShardedTensor)]


def make_model(**sizes):
    """Starts from the same weights however the model is split."""
    parallel_state.destroy_model_parallel()
    # A priority makes Megatron pass NCCL's options to new_group.
    parallel_state.initialize_model_parallel(**sizes, high_priority_stream_groups=["dp_cp", "tp"])
    model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=16,
        num_attention_heads=2,
        hidden_dropout=0,
        attention_dropout=0,
        pipeline_dtype=torch.float32,
        **sizes,
    )
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(),
        VOCABULARY,
        LENGTH,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=True,
    ).cuda()
    for shard in shards(model):
        generator = torch.Generator().manual_seed(zlib.crc32(shard.key.encode()))
        whole = torch.randn(shard.global_shape, generator=generator) / 2
        shard.data.detach().copy_(whole[shard.global_slice()])
    return model


def losses(model, rows):
    rows = rows.cuda()
    positions = torch.arange(LENGTH).expand(len(rows), -1).cuda()
    return model(rows[:, :-1], positions, None, labels=rows[:, 1:])


def train_alone():
    """Each rank trains a whole model on all the data, and returns its weights by name."""
    model = make_model()
    optimizer = torch.optim.Adam(model.parameters(), RATE, eps=EPSILON)
    for _ in range(STEPS):
        optimizer.zero_grad()
        losses(model, TOKENS).mean().backward()
        optimizer.step()
    weights = {shard.key: torch.empty(shard.global_shape) for shard in shards(model)}
    for shard in shards(model):
        weights[shard.key][shard.global_slice()] = shard.data.detach().cpu()
    return weights


def forward_step(rows, model):
    return losses(model, next(rows)), lambda output: (output.mean(), {})


def train(**sizes):
    model = make_model(**sizes)
    model.config.finalize_model_grads_func = finalize_model_grads
    parallel = DistributedDataParallel(
        model.config, DistributedDataParallelConfig(use_distributed_optimizer=True), model
    )
    optimizer = get_megatron_optimizer(
        OptimizerConfig(
            lr=RATE, adam_eps=EPSILON, weight_decay=0, clip_grad=0, use_distributed_optimizer=True
        ),
        [parallel],
    )
    replicas = parallel_state.get_data_parallel_world_size()
    rows = TOKENS.chunk(replicas)[parallel_state.get_data_parallel_rank()]
    for _ in range(STEPS):
        parallel.zero_grad_buffer()
        optimizer.zero_grad()
        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iter(rows.split(1)),
            model=[parallel],
            num_microbatches=len(rows),
            seq_length=LENGTH,
            micro_batch_size=1,
        )
        optimizer.step()
    return model


def main():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    weights = train_alone()
    for sizes in ({}, {"tensor_model_parallel_size": 2}, {"pipeline_model_parallel_size": 2}):
        for shard in shards(train(**sizes)):
            torch.testing.assert_close(shard.data.cpu(), weights[shard.key][shard.global_slice()])
    check_groups()
    dist.destroy_process_group()


run(main)
