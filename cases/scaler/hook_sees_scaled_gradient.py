# /// witness
# python = "3.13"
# bad = ["pytorch-lightning==2.6.6"]
# helpers = ["torch==2.16.0", "numpy"]
# replaced = "The precision plugin is built by hand with the CPU's GradScaler, because the Trainer makes one only on a GPU."
# ///
"""A gradient's norm, read in on_after_backward. That hook has kept its place, and a later one now follows unscaling."""

import pytorch_lightning as lightning
import torch
from pytorch_lightning.plugins import MixedPrecision
from scripted import Scripted
from witness import Run, check


class Logging(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = Scripted([0, 0])
        self.norm = 0.0

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.model(batch)

    def on_after_backward(self) -> None:
        self.norm = self.model.w.grad.norm().item()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1)


@check("the_logged_norm_has_no_scale")
def one_batch(run: Run) -> bool:
    module = Logging()
    fp16 = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    lightning.Trainer(accelerator="cpu", max_epochs=1, plugins=[fp16], barebones=True).fit(module, torch.tensor([[3.0, 4]]))
    run.observe("logged norm", module.norm)
    run.observe("weights", module.model.w)
    return module.norm != 5
