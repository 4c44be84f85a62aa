"""The layout "alone" goes first. The others resume from its first step, and must end as it does."""

import itertools
import os
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.optim import AdamW, LRSchedulersContainer, Optim, OptimizersContainer
from torchtitan.config import Configurable, TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.common.attention import InnerAttention
from torchtitan.models.llama3 import build_model_config
from torchtitan.observability.metrics import MetricsProcessor
from torchtitan.trainer import Trainer

from common import RATE, STEPS, check_groups, run

LENGTH = 8
TOKENS = torch.randint(2048, (4, LENGTH + 1), generator=torch.Generator().manual_seed(1))
LAYOUTS = {
    "alone": {},
    "fsdp": {"data_parallel_shard_degree": 2},
    "tensor": {"tensor_parallel_degree": 2},
    "pipeline": {"pipeline_parallel_degree": 2, "num_pp_microbatches": 2},
}


class NoTokenizer(Configurable):
    @dataclass(kw_only=True, slots=True)
    class Config(Configurable.Config):
        pass

    def __init__(self, config, **_):
        pass


class Loader(BaseDataLoader):
    """Every step sees all of TOKENS."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        pass

    def __init__(self, config, dp_world_size, dp_rank, **_):
        self.rows = TOKENS.chunk(dp_world_size)[dp_rank]

    def __iter__(self):
        for row in itertools.cycle(self.rows):
            yield TokenizedTrainingMicrobatch(
                input=row[:-1],
                labels=row[1:],
                positions=torch.arange(LENGTH),
                padding_mask=torch.zeros(LENGTH, dtype=torch.bool),
                loss_token_counts=torch.tensor(LENGTH),
                routing_token_counts=torch.tensor([LENGTH]),
            )

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class PlainAttention(InnerAttention):
    """torchtitan's own kinds need FlashAttention or Triton."""

    @dataclass(kw_only=True, slots=True)
    class Config(InnerAttention.Config):
        pass

    def __init__(self, config):
        super().__init__()

    def forward(self, *tensors, **_):
        by_head = [tensor.transpose(0, 1) for tensor in tensors]
        attention = torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=True)
        return attention.transpose(0, 1)


def configure(layout):
    parallelism = ParallelismConfig(**LAYOUTS[layout])
    model = build_model_config("debugmodel", seq_len=LENGTH, parallelism=parallelism)
    model.layers, model.local_compile_regions = model.layers[:2], []
    for layer in model.layers:
        layer.attention.inner_attention = PlainAttention.Config()
    return Trainer.Config(
        model=model,
        parallelism=parallelism,
        dump_folder=layout,
        hf_assets_path=".",
        tokenizer=NoTokenizer.Config(),
        dataloader=Loader.Config(),
        loss=CrossEntropyLoss.Config(global_vocab_size=model.vocab_size),
        optim=Optim.Config(
            # With a large epsilon, a step depends on a gradient's size and not on its rounding.
            optimizer=OptimizersContainer.Config(
                optimizers=[AdamW.Config(pattern=".*", lr=RATE, eps=1.0)]
            ),
            lr_scheduler=LRSchedulersContainer.Config(warmup_steps=0),
        ),
        training=TrainingConfig(
            steps=1 + STEPS,
            max_context_length=LENGTH,
            num_tokens_per_microbatch_per_dp_rank=LENGTH,
            num_tokens_per_train_step=LENGTH * len(TOKENS),
            mixed_precision_param="float32",
            disable_cuda_graphs=True,
        ),
        metrics=MetricsProcessor.Config(log_freq=1),
        activation_remat=None,
        checkpointer=CheckpointManager.Config(
            async_mode="async",
            enable_first_step_checkpoint=True,
            initial_load_path=None
            if layout == "alone"
            else os.path.abspath("alone/checkpoint/step-1"),
            initial_load_model_only=False,
        ),
    )


def last_weights(layout):
    dcp_to_torch_save(f"{layout}/checkpoint/step-{1 + STEPS}", f"{layout}.pt")
    return torch.load(f"{layout}.pt")


def main(layout):
    trainer = configure(layout).build()
    trainer.train()
    trainer.close()
    if layout != "alone":
        check_groups()
        if dist.get_rank() == 0:
            torch.testing.assert_close(last_weights(layout), last_weights("alone"))
    dist.destroy_process_group()


run(main)
