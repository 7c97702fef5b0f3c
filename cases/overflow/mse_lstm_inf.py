# /// witness
# python = "3.10"
# bad = ["pytorch-lightning==1.4.5"]
# helpers = ["torch==2.5.1", "numpy<2", "torchmetrics==0.4.1", "setuptools<80"]
# replaced = "CUDA's GradScaler and autocast are the CPU's, and the accelerator's refusal of AMP on a CPU is taken out."
# ///
"""The report's model without anomaly mode, in the Lightning that clipped before it unscaled."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.accelerators import Accelerator, CPUAccelerator
from pytorch_lightning.plugins import NativeMixedPrecisionPlugin
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector
from witness import Run, check

CPUAccelerator.setup = Accelerator.setup
torch.cuda.amp.autocast = partial(torch.autocast, "cpu", torch.half)
# oneDNN lacks an fp16 LSTM on some processors.
torch.backends.mkldnn.enabled = False

REPORT = json.loads((Path(__file__).parents[2] / "lib/testing/reference/lstm_mse.json").read_text())["cases"][0]


def as_tensor(recorded: dict[str, Any]) -> Tensor:
    return torch.tensor(recorded["data"]).view(recorded["shape"])


class Forecaster(pl.LightningModule):
    def __init__(self, has_own_nan: bool) -> None:
        super().__init__()
        self.input_norm = nn.LayerNorm(1)
        self.lstm = nn.LSTM(1, 2)
        self.layer_norm = nn.LayerNorm(2)
        self.linear = nn.Linear(2, 2)
        self.load_state_dict({name: as_tensor(each) for name, each in REPORT["params"].items()})
        self.has_own_nan = has_own_nan

    def training_step(self, rows: Tensor, index: int) -> Tensor:
        states, _ = self.lstm(self.input_norm(rows).transpose(0, 1).half())
        loss = nn.functional.mse_loss(self.linear(self.layer_norm(states[-1].relu().float())), as_tensor(REPORT["target"]))
        return loss + (self.linear.bias.sum() * 0).sqrt() if self.has_own_nan else loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.732) if self.has_own_nan else torch.optim.SGD(self.parameters(), 1)


def norm_of_one_step(model: Forecaster, scale: float, **options: Any) -> float:
    plugin = NativeMixedPrecisionPlugin()
    plugin.scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    start = parameters_to_vector(model.parameters())
    trainer = pl.Trainer(plugins=[plugin], max_epochs=1, logger=False, checkpoint_callback=False, **options)
    trainer.fit(model, torch.utils.data.DataLoader([as_tensor(REPORT["input"])], None))
    return (parameters_to_vector(model.parameters()) - start).norm().item()


@check("a_models_own_nan_is_still_reported")
def own_nan(run: Run) -> bool:
    skipped = norm_of_one_step(Forecaster(has_own_nan=True), 65536) == 0
    # Any error would have ended the check before this line.
    run.observe("an error names the operator", False)
    run.observe("steps skipped", skipped)
    return skipped


@check("b_clipping_follows_unscaling")
def clipping(run: Run) -> bool:
    norms = {scale: norm_of_one_step(Forecaster(has_own_nan=False), scale, gradient_clip_val=1) for scale in (1, 1024, 16384)}
    for scale, norm in norms.items():
        run.observe(f"clipped norm at scale {scale}.", norm, relative=1e-2)
    return min(norms.values()) < 0.99
