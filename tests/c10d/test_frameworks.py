"""The lines that docs/frameworks.md gives, each compared with training in one process.

These tests skip without `pip install accelerate transformers lightning`. This file is also the
script that their ranks run.
"""

import importlib.util
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import ucc_safe

pytestmark = pytest.mark.slow

EPOCHS, RATE = 3, 0.2


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, x, labels):
        return {"loss": nn.functional.mse_loss(self.layers(x), labels)}


def examples():
    """One batch in all, so that no sampler's order matters."""
    rows = torch.randn(16, 5, generator=torch.Generator().manual_seed(1))
    return [{"x": row[:4], "labels": row[4:]} for row in rows]


def check(model):
    alone = Regression()
    optimizer = torch.optim.SGD(alone.parameters(), RATE)
    for _ in range(EPOCHS):
        optimizer.zero_grad()
        alone(**torch.utils.data.default_collate(examples()))["loss"].backward()
        optimizer.step()
    torch.testing.assert_close(list(model.parameters()), list(alone.parameters()))
    assert dist.get_world_size() == 2 and sum(ucc_safe.status()["calls"].values()) > EPOCHS
    print(f"rank {dist.get_rank()} agrees with one process", flush=True)


def with_accelerate():
    from accelerate import Accelerator

    dist.init_process_group("ucc_safe")
    accelerator = Accelerator(cpu=True)
    model = Regression()
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), RATE), DataLoader(examples(), 8)
    )
    for _ in range(EPOCHS):
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
    assert accelerator.gather(torch.tensor([accelerator.process_index])).tolist() == [0, 1]
    check(model)
    accelerator.end_training()


def with_transformers():
    from transformers import Trainer, TrainingArguments

    dist.init_process_group("ucc_safe")
    arguments = TrainingArguments(
        "checkpoints",
        use_cpu=True,
        num_train_epochs=EPOCHS,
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
    check(trainer.model)
    dist.destroy_process_group()


def with_lightning():
    import lightning
    from lightning.pytorch.plugins.environments import LightningEnvironment
    from lightning.pytorch.strategies import DDPStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Regression()

        def training_step(self, batch):
            loss = self.model(**batch)["loss"]
            self.log("loss", loss, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), RATE)

    # Naming the environment keeps Lightning from looking for Slurm and MPI on this machine.
    strategy = DDPStrategy(
        process_group_backend="ucc_safe", cluster_environment=LightningEnvironment()
    )
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy=strategy, max_epochs=EPOCHS, logger=False
    )
    trainer.fit(module := Module(), DataLoader(examples(), 8))
    check(module)


@pytest.mark.parametrize("framework", ["accelerate", "transformers", "lightning"])
def test_two_ranks_learn_what_one_process_does(tmp_path, framework):
    if importlib.util.find_spec(framework) is None:
        pytest.skip(f"{framework} is not installed")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    # Lightning starts its own ranks.
    launcher = [] if framework == "lightning" else [*torchrun, "--nproc-per-node", "2"]
    result = subprocess.run(
        [sys.executable, *launcher, __file__, framework],
        cwd=tmp_path,
        env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"},
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert result.returncode == 0 and "[ucc_safe" not in result.stderr, result.stderr
    assert result.stdout.count("agrees with one process") == 2, result.stdout


if __name__ == "__main__":
    globals()[f"with_{sys.argv[1]}"]()
