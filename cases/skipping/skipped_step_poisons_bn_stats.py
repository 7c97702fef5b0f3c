# /// witness
# python = "3.13"
# bad = ["torch==2.16.0"]
# helpers = ["numpy"]
# ///
"""BatchNorm under autocast, in a step that GradScaler skips."""

import math

import torch
from scripted import column, scalar_layer
from witness import Run, check


def one_batch(run: Run, in_forward: bool) -> bool:
    model = torch.nn.Sequential(scalar_layer(1000), torch.nn.BatchNorm1d(1))
    if not in_forward:
        model[0].weight.register_hook(lambda gradient: torch.full_like(gradient, math.inf))
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu")
    with torch.autocast("cpu", torch.float16):
        loss = model(column([100 if in_forward else 2, 1])).mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    after = dict(model.named_buffers())
    # Whether the mean of an infinite input is inf or NaN depends on the device's way of summing.
    recorded = {name: buffer for name, buffer in after.items() if not (in_forward and name == "1.running_mean")}
    run.observe("statistics", recorded, relative=1e-3)
    run.observe("evaluation", model.eval()(column([1])), relative=1e-3)
    return any(not buffer.equal(before[name]) for name, buffer in after.items())


@check("overflow_in_forward")
def the_activation_overflows(run: Run) -> bool:
    return one_batch(run, in_forward=True)


@check("overflow_in_backward")
def the_gradient_overflows(run: Run) -> bool:
    return one_batch(run, in_forward=False)
