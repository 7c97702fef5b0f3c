# /// witness
# python = "3.13"
# bad = ["torch==2.16.0"]
# helpers = ["numpy"]
# ///
"""Fused SGD with momentum under a GradScaler, whose first step overflows."""

import math

import torch
from scripted import Scripted
from witness import Run, check


@check("momentum_starts_at_the_first_applied_step")
def three_batches(run: Run) -> bool:
    # This fills new memory with NaN, so that the outcome does not depend on what lay there.
    torch.use_deterministic_algorithms(True)
    model = Scripted([0])
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5, fused=True)
    scaler = torch.amp.GradScaler("cpu")
    for gradient in (math.inf, 1, 1):
        optimizer.zero_grad()
        scaler.scale(model([gradient])).backward()
        scaler.step(optimizer)
        scaler.update()
    run.observe("weight", model.w)
    return model.w.item() != -2.5
