# /// witness
# python = "3.13"
# bad = ["pytorch-lightning==2.6.6"]
# helpers = ["torch==2.16.0", "numpy"]
# ///
"""Three epochs under StochasticWeightAveraging, each with a validation."""

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import StochasticWeightAveraging
from scripted import column, scalar_layer
from torch.utils.data import DataLoader
from witness import Run, check


class Model(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = scalar_layer(0)
        self.validation_loss = float("nan")

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        return self.model(batch).sum()

    def validation_step(self, batch: torch.Tensor, batch_idx: int) -> None:
        self.validation_loss = self.model(batch).item()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1)


@check("it_scores_the_final_model")
def three_epochs(run: Run) -> bool:
    model = Model()
    # It counts epochs from 1, and averages the weights with which each begins.
    swa = StochasticWeightAveraging(swa_lrs=1.0, swa_epoch_start=2)
    pl.Trainer(max_epochs=3, callbacks=[swa], logger=False).fit(model, DataLoader(column([1])), DataLoader(column([1])))
    run.observe("last validation loss", model.validation_loss)
    run.observe("final weight", model.model.weight)
    return model.validation_loss != model.model.weight.item()
