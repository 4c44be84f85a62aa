import deepspeed
import torch
import torch.distributed as dist

from common import RATE, STEPS, Regression, check_groups, check_weights, examples, run


def train(zero_stage):
    model = Regression()
    engine, _, loader, _ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), RATE),
        training_data=examples(),
        config={
            "train_batch_size": len(examples()),
            "gradient_clipping": 0,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {
                "stage": zero_stage,
                "reduce_bucket_size": 1000,
                "stage3_param_persistence_threshold": 0,
            },
        },
    )
    for _ in range(STEPS):
        for batch in loader:
            on_device = {name: tensor.to(engine.device) for name, tensor in batch.items()}
            engine.backward(engine(**on_device)["loss"])
            engine.step()
    engine.save_checkpoint(f"stage{zero_stage}")
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        check_weights(model)


def main():
    for zero_stage in range(4):
        train(zero_stage)
    check_groups()
    dist.destroy_process_group()


run(main)
