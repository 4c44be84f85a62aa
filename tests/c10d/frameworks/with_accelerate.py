import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.utils.data import DataLoader

from common import ON_GPU, RATE, STEPS, Regression, check_groups, check_weights, examples, run


def main(backend=None):
    if backend:
        dist.init_process_group(backend)
    accelerator = Accelerator(cpu=not ON_GPU)
    model = Regression()
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), RATE), DataLoader(examples(), 8)
    )
    for _ in range(STEPS):
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
    index = torch.tensor([accelerator.process_index], device=accelerator.device)
    assert accelerator.gather(index).tolist() == [0, 1]
    check_weights(model)
    check_groups(backend)
    accelerator.end_training()


run(main)
