import lightning
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader

from common import ON_GPU, RATE, STEPS, Regression, check_groups, check_weights, examples, run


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


def main(backend=None):
    # Naming the environment keeps Lightning from looking for Slurm and MPI on this machine.
    strategy = DDPStrategy(
        process_group_backend=backend, cluster_environment=LightningEnvironment()
    )
    trainer = lightning.Trainer(
        accelerator="cuda" if ON_GPU else "cpu",
        devices=2,
        strategy=strategy,
        max_epochs=STEPS,
        logger=False,
    )
    trainer.fit(module := Module(), DataLoader(examples(), 8))
    check_weights(module)
    check_groups(backend)


run(main)
