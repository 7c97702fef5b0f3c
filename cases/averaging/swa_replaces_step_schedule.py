# /// witness
# python = "3.10"
# bad = ["pytorch-lightning==1.2.7"]
# helpers = ["torch==1.12.1", "numpy<2", "torchmetrics==0.2.0", "setuptools<80", "six"]
# ///
"""A schedule by step under StochasticWeightAveraging, which is given no rate."""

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
        self.rates: list[float] = []

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        self.rates.append(self.trainer.optimizers[0].param_groups[0]["lr"])
        return self.model(batch).sum()

    def configure_optimizers(self) -> tuple[list, list]:
        optimizer = torch.optim.SGD(self.parameters(), lr=1.0)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), "interval": "step"}]


@check("the_schedule_goes_on")
def three_epochs(run: Run) -> bool:
    model = Model()
    swa = StochasticWeightAveraging(swa_epoch_start=2)  # counted from 1
    pl.Trainer(max_epochs=3, callbacks=[swa], logger=False, checkpoint_callback=False).fit(model, DataLoader(column([1, 1])))
    run.observe("rates", model.rates)
    return model.rates != [0.5**step for step in range(6)]
