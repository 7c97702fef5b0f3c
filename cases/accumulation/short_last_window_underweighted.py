# /// witness
# python = "3.13"
# bad = ["pytorch-lightning==2.6.6"]
# helpers = ["torch==2.16.0", "numpy"]
# ///
"""An epoch of five batches in windows of four, in Lightning's Trainer."""

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins import MixedPrecision
from scripted import Scripted
from witness import Run, check


class Module(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = Scripted([0])

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.model(batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1)


@check("it_has_full_weight")
def one_epoch(run: Run) -> bool:
    module = Module()
    fp16 = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    trainer = pl.Trainer(accelerator="cpu", plugins=[fp16], accumulate_grad_batches=4, max_epochs=1, barebones=True)
    trainer.fit(module, torch.utils.data.DataLoader(torch.ones(5)))
    run.observe("steps applied", trainer.global_step)
    run.observe("weight", module.model.w)
    return module.model.w.item() != -2
