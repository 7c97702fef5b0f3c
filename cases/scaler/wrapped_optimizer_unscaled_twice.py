# /// witness
# python = "3.10"
# bad = ["accelerate==0.3.0"]
# good = ["accelerate==0.4.0"]
# helpers = ["torch==2.5.1", "numpy<2", "packaging"]
# replaced = "The Accelerator's scaler, which is off without a GPU, is replaced by the CPU's GradScaler."
# ///
"""Accelerator.clip_grad_norm_ and then a step, in fp16."""

import torch
from accelerate import Accelerator
from scripted import Scripted
from witness import Run, check


@check("a_gradient_is_divided_once")
def clip_and_step(run: Run) -> bool:
    accelerator = Accelerator(fp16=True)
    accelerator.scaler = torch.amp.GradScaler("cpu")
    model = Scripted([0, 0])
    optimizer = accelerator.prepare(torch.optim.SGD(model.parameters(), lr=1))
    accelerator.backward(model([3, 4]))
    accelerator.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    run.observe("weights", model.w)
    return not torch.allclose(model.w, torch.tensor([-0.6, -0.8]))
