# /// witness
# python = "3.13"
# bad = ["torch==2.14.1"]
# helpers = ["numpy"]
# ///
"""PyTorch's AdamW with fp32 tensors as its betas. For beta1 it shares the fault that was reported in tt-metal."""

import torch
from scripted import Scripted
from witness import Run, check


@check("the_first_step_has_the_given_betas")
def one_step(run: Run) -> bool:
    model = Scripted([0], torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1, betas=(torch.tensor(0.998), torch.tensor(0.999)))
    model([1]).backward()
    optimizer.step()
    run.observe("first moment", optimizer.state[model.w]["exp_avg"])
    run.observe("second moment", optimizer.state[model.w]["exp_avg_sq"])
    run.observe("weight", model.w)
    return abs(model.w.item() + 1) > 2**-7
