# /// witness
# python = "3.10"
# bad = ["accelerate==0.12.0"]
# helpers = ["torch==2.5.1", "numpy<2", "setuptools<80"]
# replaced = "The Accelerator is given a GradScaler for the CPU, because it makes its own only on a GPU."
# ///
"""Two optimizers of one Accelerator. Each one's step() also updates the scaler."""

import math

import torch
from accelerate import Accelerator
from scripted import Scripted
from witness import Run, check


def one_iteration(run: Run, first_gradient: float) -> list[float]:
    accelerator = Accelerator()
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=1)
    first, second = Scripted([0]), Scripted([0])
    optimizers = [accelerator.prepare(torch.optim.SGD(model.parameters(), lr=1)) for model in (first, second)]
    accelerator.backward(first([first_gradient]))
    accelerator.backward(second([1]))
    for optimizer in optimizers:
        optimizer.step()
    weights = [first.w.item(), second.w.item()]
    run.observe("weights", weights)
    run.observe("scale", accelerator.scaler.get_scale())
    return weights


@check("the_scale_moves_once")
@check("an_update_between_the_steps_raises_the_scale")
def after_a_clean_step(run: Run) -> bool:
    return one_iteration(run, 1) != [-1, -1]


@check("an_update_between_the_steps_lowers_the_scale")
def after_a_skipped_step(run: Run) -> bool:
    return one_iteration(run, math.inf) != [0, -1]
