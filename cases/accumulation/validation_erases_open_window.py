# /// witness
# python = "3.10"
# bad = ["pytorch-lightning==2.0.9"]
# good = ["pytorch-lightning==2.1.0"]
# helpers = ["torch==2.5.1", "numpy<2", "setuptools<80"]
# ///
"""A validation after the second of three accumulated batches."""

import pytorch_lightning as pl
import torch
from scripted import column, scalar_layer
from torch.utils.data import DataLoader
from witness import Run, check


class Model(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = scalar_layer(0)

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        return self.model(batch).sum()

    def validation_step(self, batch: torch.Tensor, batch_idx: int) -> None:
        self.model(batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1)


@check("every_micro_batch_counts")
def one_window(run: Run) -> bool:
    model = Model()
    trainer = pl.Trainer(max_epochs=1, accumulate_grad_batches=3, val_check_interval=2, logger=False)
    trainer.fit(model, DataLoader(column([6, 3, 3])), DataLoader(column([6])))
    run.observe("weight", model.model.weight)
    return abs(model.model.weight.item() + 4) > 1e-5
