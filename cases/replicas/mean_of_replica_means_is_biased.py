# /// witness
# python = "3.13"
# bad = ["torch==2.16.0"]
# helpers = ["numpy"]
# replaced = "DataParallel's copies between GPUs are copies on the CPU, and its replicas run in turn."
# ///
"""A model that returns its mean loss, under DataParallel. The replicas' losses are averaged as in the report."""

import torch
from cpu_data_parallel import CpuDataParallel
from scripted import column, scalar_layer
from witness import Run, check


class MeanLoss(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = scalar_layer(1)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        return self.layer(rows).mean()


@check("each_row_weighs_the_same")
def three_rows_on_two_replicas(run: Run) -> bool:
    model = MeanLoss()
    loss = CpuDataParallel(model)(column([1, 1, 4])).mean()
    loss.backward()
    run.observe("loss and gradient", [loss.item(), model.layer.weight.grad.item()])
    return loss.item() != 2
