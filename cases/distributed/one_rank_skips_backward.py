# /// witness
# python = "3.10"
# bad = ["pytorch-lightning==2.0.1"]
# helpers = ["torch==2.5.1", "numpy<2", "setuptools<80"]
# ///
"""Lightning's Trainer on two ranks, one of which returns no loss for its second batch. Later releases refuse that."""

import pytorch_lightning as pl
import torch
from scripted import Scripted
from witness import Run, check


class Module(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = Scripted([0])
        self.batches = 0

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor | None:
        self.batches += 1
        return None if (self.global_rank, batch_idx) == (1, 1) else self.model(batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1)


@check("the_mean_is_over_the_other_ranks", ranks=2, hangs=True)
def three_batches(run: Run) -> bool:
    run.join()
    module = Module()
    trainer = pl.Trainer(accelerator="cpu", strategy="ddp", devices=2, max_epochs=1, barebones=True)
    try:
        trainer.fit(module, torch.utils.data.DataLoader(torch.ones(3 * run.size)))
        trainer.strategy.barrier()
    finally:
        assert module.batches == 3, "a rank stopped before the batch with no loss could matter"
    return False
