import torch.distributed as dist
from transformers import Trainer, TrainingArguments

from common import ON_GPU, RATE, STEPS, Regression, check_groups, check_weights, examples, run


def main(backend=None):
    if backend:
        dist.init_process_group(backend)
    arguments = TrainingArguments(
        "checkpoints",
        use_cpu=not ON_GPU,
        num_train_epochs=STEPS,
        per_device_train_batch_size=8,
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        report_to="none",
    )
    trainer = Trainer(Regression(), arguments, train_dataset=examples(), eval_dataset=examples())
    trainer.train()
    assert trainer.evaluate()["eval_loss"] > 0
    check_weights(trainer.model)
    check_groups(backend)
    dist.destroy_process_group()


run(main)
