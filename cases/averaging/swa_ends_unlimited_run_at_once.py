# /// witness
# python = "3.13"
# bad = ["pytorch-lightning==2.5.5"]
# good = ["pytorch-lightning==2.6.1"]
# helpers = ["torch==2.16.0", "numpy"]
# ///
"""StochasticWeightAveraging on a model with BatchNorm, with no limit on the epochs."""

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import StochasticWeightAveraging
from scripted import column, scalar_layer
from torch.utils.data import DataLoader
from witness import Run, check


class Model(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = torch.nn.Sequential(scalar_layer(1), torch.nn.BatchNorm1d(1))

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        return self.model(batch).mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1)


@check("it_takes_all_its_steps")
def four_steps(run: Run) -> bool:
    model = Model()
    swa = StochasticWeightAveraging(swa_lrs=1.0, swa_epoch_start=2)
    trainer = pl.Trainer(max_epochs=-1, max_steps=4, callbacks=[swa], logger=False)
    trainer.fit(model, DataLoader(column([0, 2, 2, 4]), batch_size=2))
    run.observe("steps applied", trainer.global_step)
    return trainer.global_step != 4
