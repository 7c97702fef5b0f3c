# /// witness
# python = "3.13"
# bad = ["pytorch-lightning==2.6.6"]
# helpers = ["torch==2.16.0", "numpy"]
# ///
"""Epochs of five batches in windows of two, with a validation after every two windows' worth."""

import pytorch_lightning as pl
import torch
from scripted import column, scalar_layer
from torch.utils.data import DataLoader
from witness import Run, check


class Model(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = scalar_layer(0)
        self.validated: list[int] = []

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        return self.model(batch).sum()

    def validation_step(self, batch: torch.Tensor, batch_idx: int) -> None:
        self.validated.append(self.global_step)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1)


@check("it_keeps_to_its_steps")
def seven_steps(run: Run) -> bool:
    model = Model()
    trainer = pl.Trainer(
        max_steps=7,
        accumulate_grad_batches=2,
        val_check_interval=2 * 2,
        check_val_every_n_epoch=None,
        num_sanity_val_steps=0,
        logger=False,
    )
    trainer.fit(model, DataLoader(column([1] * 5)), DataLoader(column([1])))
    run.observe("validated after steps", model.validated)
    return model.validated != [2, 4, 6]
