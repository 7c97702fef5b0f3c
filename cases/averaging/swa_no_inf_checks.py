# /// witness
# python = "3.10"
# bad = ["pytorch-lightning==2.0.1"]
# helpers = ["torch==2.5.1", "numpy<2", "setuptools<80"]
# replaced = "The precision plugin is given the CPU as its device, and the CPU's GradScaler."
# ///
"""The report's model under Lightning's StochasticWeightAveraging."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins import MixedPrecisionPlugin
from torch import Tensor, nn
from torch.utils.data import DataLoader
from witness import Run, check

ASSERTION = "No inf checks were recorded for this optimizer."


def fit(model: pl.LightningModule, batches: list[Tensor], swa_rate: float, precision: str = "16-mixed",
        validate: bool = True, **options: Any) -> None:
    scaler = torch.amp.GradScaler("cpu") if precision == "16-mixed" else None
    trainer = pl.Trainer(plugins=[MixedPrecisionPlugin(precision, "cpu", scaler)], logger=False,
                         callbacks=[pl.callbacks.StochasticWeightAveraging(swa_rate)], enable_checkpointing=False, **options)
    trainer.fit(model, DataLoader(batches, None), DataLoader(batches[:1], None) if validate else None)


class Reported(pl.LightningModule):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.layer = nn.Linear(100, 20)
        self.unused = nn.BatchNorm1d(10)
        self.run = run

    def training_step(self, rows: Tensor, index: int) -> Tensor:
        return self.layer(rows).sum()

    def validation_step(self, rows: Tensor, index: int) -> None:
        self.layer(rows)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.layer.parameters(), lr=0.1)

    def observe(self, weights: str, when: str) -> None:
        self.run.observe(weights, {"bias": self.layer.bias}, absolute=1e-4)
        self.run.observe(f"scale {when}", self.trainer.precision_plugin.scaler.get_scale())
        self.run.observe(f"steps {when}", self.trainer.optimizers[0].state[self.layer.bias]["step"])

    def on_train_epoch_start(self) -> None:
        # The callback has loaded the average by now.
        if self.current_epoch == 10:
            self.average = self.layer.bias.detach().clone()
            self.observe("average", "before the refresh")


def ten_epochs(run: Run, **options: Any) -> bool:
    # The harness's seed, so that the same steps overflow.
    torch.manual_seed(41)
    model = Reported(run)
    fit(model, list(torch.randn(4, 100).split(2)), swa_rate=0.01, max_epochs=10, **options)
    model.observe("final weights", "after the refresh")
    return not model.layer.bias.equal(model.average)


check("a_the_refresh_takes_no_step", error=ASSERTION)(ten_epochs)
check("b_no_drift_without_validation")(partial(ten_epochs, validate=False))
check("c_with_accumulation", error=ASSERTION)(partial(ten_epochs, accumulate_grad_batches=2))


class UsedBatchNorm(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 2), nn.BatchNorm1d(2))

    def training_step(self, rows: Tensor, index: int) -> Tensor:
        return self.layers(rows).float().square().mean()

    def validation_step(self, rows: Tensor, index: int) -> None:
        self.layers(rows)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0)


def as_tensor(recorded: dict[str, Any]) -> Tensor:
    return torch.tensor(recorded["data"]).view(recorded["shape"])


@check("d_statistics_match_pytorch", error=ASSERTION)
def bf16_and_then_fp16(run: Run) -> bool:
    recorded = json.loads((Path(__file__).parents[2] / "lib/testing/reference/swa.json").read_text())["update_bn"]
    for precision, name in (("bf16-mixed", "BFloat16"), ("16-mixed", "Half")):
        model = UsedBatchNorm()
        state = recorded["params"] | recorded["buffers_before"]
        model.layers.load_state_dict({key: as_tensor(each) for key, each in state.items()})
        # The callback takes no rate of 0.
        fit(model, [as_tensor(rows) for rows in recorded["batches"]], 1e-30, precision, max_epochs=3)
        run.observe(f"statistics in {name}", dict(model.layers.named_buffers()), absolute=2**-6, relative=2**-6)
    return False
