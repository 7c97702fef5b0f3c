# /// witness
# python = "3.10"
# bad = ["accelerate==1.14.0"]
# helpers = ["torch==2.5.1", "numpy<2"]
# replaced = "The Accelerator is handed the CPU's GradScaler, because it makes one only on a GPU."
# ///
"""AcceleratedOptimizer.step_was_skipped over fused AdamW."""

import math

import torch
from accelerate import Accelerator
from scripted import Scripted
from witness import Run, check


@check("the_flag_follows_the_kernel")
def two_batches(run: Run) -> bool:
    accelerator = Accelerator()
    accelerator.scaler = torch.amp.GradScaler("cpu")
    model = Scripted([0])
    optimizer = accelerator.prepare(torch.optim.AdamW(model.parameters(), lr=1, fused=True))

    def skips(gradient: float) -> bool:
        optimizer.zero_grad()
        accelerator.backward(model([gradient]))
        optimizer.step()
        return optimizer.step_was_skipped

    noticed = skips(math.inf)
    run.observe("overflow said to be skipped", noticed)
    run.observe("clean step said to be skipped", skips(1))
    run.observe("weight", model.w, absolute=1e-4)
    return not noticed
