# /// witness
# python = "3.10"
# bad = ["pytorch-lightning==2.2.0"]
# good = ["pytorch-lightning==2.5.0"]
# helpers = ["torch==2.5.1", "numpy<2", "setuptools<80"]
# ///
"""ModelCheckpoint saves after the second of three batches, and a new Trainer goes on from that file."""

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from scripted import Scripted
from witness import Run, check


class Net(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.scripted = Scripted([0.0])
        self.numbers: list[int] = []

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        self.numbers.append(batch_idx)
        return self.scripted([1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1)


@check("the_run_goes_on_with_the_next_batch")
def resumed_inside_the_epoch(run: Run) -> bool:
    batches = torch.utils.data.DataLoader([0, 1, 2])
    saver = ModelCheckpoint(".", "run", every_n_train_steps=2)
    pl.Trainer(max_epochs=1, callbacks=[saver], logger=False).fit(Net(), batches)
    net = Net()
    pl.Trainer(max_epochs=1, enable_checkpointing=False, logger=False).fit(net, batches, ckpt_path="run.ckpt")
    run.observe("first batch after the resume", net.numbers[0])
    run.observe("weight", net.scripted.w)
    return net.numbers != [2] or net.scripted.w.item() != -3
