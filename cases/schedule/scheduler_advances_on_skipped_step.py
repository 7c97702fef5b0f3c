# /// witness
# python = "3.13"
# bad = ["torch==2.16.0"]
# helpers = ["numpy"]
# ///
"""The usual loop of GradScaler and a scheduler, whose first step overflows."""

import math

import torch
from scripted import Scripted
from witness import Run, check


@check("only_applied_steps_count")
def a_skip_and_a_step(run: Run) -> bool:
    model = Scripted([0])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.1)
    scaler = torch.amp.GradScaler("cpu")
    for gradient in (math.inf, 1):
        optimizer.zero_grad()
        scaler.scale(model([gradient])).backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
    run.observe("weight", model.w)
    run.observe("next rate", optimizer.param_groups[0]["lr"])
    return not math.isclose(model.w.item(), -0.1, rel_tol=1e-6)
