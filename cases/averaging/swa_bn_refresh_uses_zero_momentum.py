# /// witness
# python = "3.10"
# bad = ["pytorch-lightning==1.7.7"]
# good = ["pytorch-lightning==1.8.0"]
# helpers = ["torch==1.12.1", "numpy<2", "torchmetrics<0.12", "setuptools<80", "six"]
# ///
"""Lightning's StochasticWeightAveraging on a model that is one BatchNorm."""

import pytorch_lightning as pl
import torch
from scripted import column
from witness import Run, check


class Model(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(1)

    def training_step(self, batch: torch.Tensor, _: int) -> torch.Tensor:
        return self.norm(batch).mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


@check("the_batches_are_averaged")
def two_batches(run: Run) -> bool:
    model = Model()
    swa = pl.callbacks.StochasticWeightAveraging(swa_lrs=0.1, swa_epoch_start=1)
    trainer = pl.Trainer(max_epochs=2, callbacks=[swa], logger=False, enable_checkpointing=False)
    trainer.fit(model, torch.utils.data.DataLoader(column([0, 2, 2, 4]), batch_size=2))
    statistics = torch.cat([model.norm.running_mean, model.norm.running_var])
    run.observe("mean and variance", statistics)
    run.observe("momentum", model.norm.momentum)
    return not statistics.allclose(torch.tensor([2.0, 2.0]))
