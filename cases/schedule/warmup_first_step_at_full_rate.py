# /// witness
# python = "3.10"
# bad = ["deepspeed==0.15.1"]
# good = ["deepspeed==0.15.3"]
# helpers = ["torch==2.5.1", "numpy<2", "setuptools<80"]
# ///
"""WarmupLR, stepped after the optimizer as DeepSpeed's engine steps it."""

import torch
from deepspeed.runtime.lr_schedules import WarmupLR
from scripted import Scripted
from witness import Run, check


@check("the_first_step_is_on_the_schedule")
def five_steps(run: Run) -> bool:
    model = Scripted([0.0])
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    warmup = WarmupLR(optimizer, warmup_min_lr=0, warmup_max_lr=1, warmup_num_steps=4, warmup_type="linear")
    weights = []
    for _ in range(5):
        optimizer.zero_grad()
        model([1]).backward()
        optimizer.step()
        warmup.step()
        weights.append(model.w.item())
    run.observe("weight after the first step", weights[0])
    run.observe("rate after the warm-up", optimizer.param_groups[0]["lr"])
    return weights[0] != 0
