# /// witness
# python = "3.13"
# bad = ["pytorch-lightning==2.6.6"]
# helpers = ["torch==2.16.0", "numpy"]
# ///
"""A validation step that turns gradients on, under the Trainer's defaults."""

import pytorch_lightning as pl
import torch
from scripted import column, scalar_layer
from witness import Run, check


class Net(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = scalar_layer(3)

    def validation_step(self, batch: torch.Tensor) -> None:
        with torch.enable_grad():
            position = batch.clone().requires_grad_()
            self.log("force", torch.autograd.grad(self.layer(position).square().sum(), position)[0].sum())


@check("gradients_can_be_turned_on", error="does not require grad")
def one_batch(run: Run) -> bool:
    results = pl.Trainer(logger=False).validate(Net(), torch.utils.data.DataLoader(column([2])))
    return results[0]["force"] != 36
