# /// witness
# python = "3.10"
# bad = ["torch==1.12.1"]
# good = ["torch==2.0.0"]
# helpers = ["numpy<2"]
# ///
"""An EMA of BatchNorm through AveragedModel."""

import torch
from scripted import column
from torch.optim.swa_utils import AveragedModel
from witness import Run, check


@check("it_has_the_live_buffers")
def two_steps(run: Run) -> bool:
    model = torch.nn.BatchNorm1d(1)
    averaged = AveragedModel(model, avg_fn=lambda average, weight, _: (average + weight) / 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    for _ in range(2):
        optimizer.zero_grad()
        model(column([9, 11])).mean().backward()
        optimizer.step()
        averaged.update_parameters(model)
    output = averaged.eval()(column([1.9]))
    run.observe("running mean", averaged.module.running_mean)
    run.observe("output", output, absolute=1e-5)
    return abs(output.item() + 1.5) > 1e-5
