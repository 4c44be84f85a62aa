import deepspeed
import torch
import torch.distributed as dist

from common import RATE, STEPS, Regression, check_groups, check_weights, examples, run

CONFIG = {"train_batch_size": len(examples()), "gradient_clipping": 0}


def train_with_zero(stage):
    zero = {"stage": stage, "reduce_bucket_size": 1000, "stage3_param_persistence_threshold": 0}
    model = Regression()
    engine, _, loader, _ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), RATE),
        training_data=examples(),
        config=CONFIG | {"zero_optimization": zero, "zero_allow_untested_optimizer": True},
    )
    for _ in range(STEPS):
        for batch in loader:
            on_device = {name: tensor.to(engine.device) for name, tensor in batch.items()}
            engine.backward(engine(**on_device)["loss"])
            engine.step()
    engine.save_checkpoint(f"stage{stage}")
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        check_weights(model)


def train_in_a_pipeline():
    model = deepspeed.PipelineModule(
        Regression().layers, 2, loss_fn=torch.nn.MSELoss(), partition_method="uniform"
    )
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), RATE),
        training_data=[(one["x"], one["labels"]) for one in examples()],
        config=CONFIG | {"train_micro_batch_size_per_gpu": 4},
    )
    for _ in range(STEPS):
        engine.train_batch()
    check_weights(model, slice(*model.parts[engine.stage_id :][:2]))


def main():
    for stage in range(4):
        train_with_zero(stage)
    train_in_a_pipeline()
    check_groups()
    dist.destroy_process_group()


run(main)
