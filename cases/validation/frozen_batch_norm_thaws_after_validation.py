# /// witness
# python = "3.10"
# bad = ["pytorch-lightning==2.1.4"]
# good = ["pytorch-lightning==2.2.0"]
# helpers = ["torch==2.5.1", "numpy<2", "setuptools<80"]
# ///
"""A BatchNorm in eval mode, through three epochs that each end with a validation."""

import pytorch_lightning as pl
import torch
from scripted import column, scalar_layer
from witness import Run, check


class Net(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.frozen = torch.nn.BatchNorm1d(1).requires_grad_(False)
        self.head = scalar_layer(1)

    def on_train_start(self) -> None:
        # The start of fit() sets train mode too. Freezing after that leaves the validation as the only cause.
        self.frozen.eval()

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.head(self.frozen(batch)).mean()

    def validation_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.head(self.frozen(batch)).mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.head.parameters(), lr=0.1)


@check("each_module_gets_its_own_mode_back")
def three_epochs(run: Run) -> bool:
    net = Net()
    batches = torch.utils.data.DataLoader(column([4, 6]), batch_size=2)
    pl.Trainer(max_epochs=3, num_sanity_val_steps=0, logger=False, enable_checkpointing=False).fit(net, batches, batches)
    run.observe("running mean", net.frozen.running_mean, absolute=1e-5)
    run.observe("the frozen part's mode", net.frozen.training)
    run.observe("the head's mode", net.head.training)
    return net.frozen.training or net.frozen.running_mean.item() != 0
