# /// witness
# python = "3.10"
# bad = ["pytorch-lightning==2.3.3"]
# good = ["pytorch-lightning==2.4.0"]
# helpers = ["torch==2.5.1", "numpy<2", "setuptools<80"]
# ///
"""A save that is cut off halfway. Lightning mended the report in 0.6.0, and the bug came back: that is its issue 19970."""

import contextlib
import resource

import pytorch_lightning as pl
import torch
from scripted import Scripted
from witness import Run, check


class Model(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.scripted = Scripted([0.0])

    def training_step(self, *_: object) -> torch.Tensor:
        return self.scripted([1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1)


@check("the_earlier_one_survives", error="failed finding central directory")
def the_second_save_is_cut_off(run: Run) -> bool:
    path = run.folder / "run"
    model = Model()
    trainer = pl.Trainer(max_epochs=1, logger=False, enable_checkpointing=False)
    trainer.fit(model, [0])
    trainer.save_checkpoint(path)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, [0])
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size // 2, usual[1]))
    with contextlib.suppress(OSError):
        trainer.save_checkpoint(path)
    resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    weight = Model.load_from_checkpoint(path).scripted.w
    run.observe("resumed weight", weight)
    return weight.item() != -1
