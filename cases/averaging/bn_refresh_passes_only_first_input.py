# /// witness
# python = "3.13"
# bad = ["torch==2.16.0"]
# helpers = ["numpy"]
# ///
"""torch.optim.swa_utils.update_bn on a model with two inputs."""

import torch
from scripted import column
from torch.optim.swa_utils import update_bn
from witness import Run, check


class TwoInputs(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(1)

    def forward(self, signal: torch.Tensor, baseline: torch.Tensor) -> torch.Tensor:
        return self.norm(signal - baseline)


@check("every_input_reaches_the_model", error="missing 1 required positional argument")
def two_batches(run: Run) -> bool:
    model = TwoInputs()
    update_bn([(column([1, 3]), column([1, 1])), (column([4, 6]), column([2, 2]))], model)
    statistics = torch.cat([model.norm.running_mean, model.norm.running_var])
    run.observe("mean and variance", statistics)
    return statistics.tolist() != [2, 2]
