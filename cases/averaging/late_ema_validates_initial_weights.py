# /// witness
# python = "3.13"
# bad = ["pytorch-lightning==2.6.6"]
# helpers = ["torch==2.16.0", "numpy"]
# ///
"""A validation just before EMAWeightAveraging begins."""

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EMAWeightAveraging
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


@check("the_trained_weights_are_scored")
def three_steps(run: Run) -> bool:
    model = Model()
    trainer = pl.Trainer(max_epochs=1, callbacks=[EMAWeightAveraging(decay=0.9, update_starting_at_step=3)], logger=False)
    trainer.fit(model, DataLoader(column([1, 1, 1])), DataLoader(column([1])))
    run.observe("validation loss", model.validation_loss)
    return model.validation_loss != -3
