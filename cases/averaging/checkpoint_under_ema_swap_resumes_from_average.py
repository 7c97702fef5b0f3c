# /// witness
# python = "3.10"
# bad = ["schnetpack==2.1.1"]
# helpers = ["pytorch-lightning==2.6.6", "torch==2.4.0", "numpy"]
# ///
"""SchNetPack's EMA callback, with Lightning's default checkpoints."""

import pytorch_lightning as pl
import torch
from schnetpack.train import ExponentialMovingAverage
from scripted import column, scalar_layer
from torch.utils.data import DataLoader
from witness import Run, check


class Model(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = scalar_layer(0)
        self.trained_from: list[float] = []
        self.validated = 0.0

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        self.trained_from.append(self.model.weight.item())
        return self.model(batch).sum()

    def validation_step(self, batch: torch.Tensor, batch_idx: int) -> None:
        self.validated = self.model.weight.item()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1)


def job(model: Model, epochs: int, checkpoint: str | None) -> str:
    """Returns the checkpoint that it wrote."""
    trainer = pl.Trainer(max_epochs=epochs, callbacks=[ExponentialMovingAverage(decay=0.125)], logger=False)
    trainer.fit(model, DataLoader(column([1, 1])), DataLoader(column([1])), ckpt_path=checkpoint)
    return trainer.checkpoint_callback.best_model_path


@check("training_goes_on_from_the_live_weights")
def in_two_jobs(run: Run) -> bool:
    first, second = Model(), Model()
    job(second, 2, job(first, 1, None))
    run.observe("validated weight", first.validated)
    run.observe("weight before each step", first.trained_from + second.trained_from)
    return first.trained_from + second.trained_from != [0, -1, -2, -3]
