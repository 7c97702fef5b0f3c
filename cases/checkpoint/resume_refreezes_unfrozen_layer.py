# /// witness
# python = "3.13"
# bad = ["pytorch-lightning==2.6.6"]
# helpers = ["torch==2.16.0", "numpy"]
# ///
"""BaseFinetuning unfreezes the backbone for epoch 1, and the run is resumed at epoch 2."""

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import BaseFinetuning
from scripted import scalar_layer
from witness import Run, check


class Net(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.head = scalar_layer(0)
        self.backbone = scalar_layer(0)

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return (self.head.weight + self.backbone.weight).sum()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.head.parameters(), lr=1)


class Thaw(BaseFinetuning):
    def freeze_before_training(self, net: Net) -> None:
        self.freeze(net.backbone)

    def finetune_function(self, net: Net, epoch: int, optimizer: torch.optim.Optimizer) -> None:
        if epoch == 1:
            self.unfreeze_and_add_param_group(net.backbone, optimizer, lr=1, initial_denom_lr=1)


def job(epochs: int, checkpoint: str | None) -> Net:
    net = Net()
    trainer = pl.Trainer(max_epochs=epochs, callbacks=[Thaw()], logger=False, enable_checkpointing=False)
    trainer.fit(net, torch.utils.data.DataLoader([0]), ckpt_path=checkpoint)
    trainer.save_checkpoint("run.ckpt")
    return net


@check("the_backbone_goes_on_training")
def resumed_after_the_thaw(run: Run) -> bool:
    assert job(4, None).backbone.weight.item() == -3
    job(2, None)
    net = job(4, "run.ckpt")
    run.observe("head", net.head.weight)
    run.observe("backbone", net.backbone.weight)
    return net.backbone.weight.item() != -3
