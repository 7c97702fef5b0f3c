# /// witness
# python = "3.10"
# bad = ["pytorch-lightning==1.7.1"]
# good = ["pytorch-lightning==1.7.2"]
# helpers = ["torch==1.12.1", "numpy<2", "torchmetrics==0.9.3", "setuptools<80", "six"]
# ///
"""A run under StochasticWeightAveraging, and another from its third epoch's checkpoint."""

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint, StochasticWeightAveraging
from scripted import column, scalar_layer
from torch.utils.data import DataLoader
from witness import Run, check


class Model(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = scalar_layer(0)

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        return self.model(batch).sum()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1)


def final_weight(checkpoint: str | None) -> float:
    model = Model()
    # It counts epochs from 1, and averages the weights with which each begins.
    swa = StochasticWeightAveraging(swa_lrs=1.0, swa_epoch_start=3)
    each_epoch = ModelCheckpoint(dirpath=".", filename="{epoch}", save_top_k=-1)
    trainer = pl.Trainer(max_epochs=5, callbacks=[swa, each_epoch], logger=False)
    trainer.fit(model, DataLoader(column([1])), ckpt_path=checkpoint)
    return model.model.weight.item()


@check("it_ends_as_the_unbroken_run", error="has no attribute 'n_averaged'")
def in_two_jobs(run: Run) -> bool:
    unbroken = final_weight(None)
    run.observe("unbroken weight", unbroken)
    resumed = final_weight("epoch=2.ckpt")
    run.observe("resumed weight", resumed)
    return resumed != unbroken
