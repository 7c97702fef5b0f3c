# /// witness
# python = "3.10"
# bad = ["deepspeed==0.5.8"]
# good = ["deepspeed==0.6.5"]
# helpers = ["torch==1.12.1", "numpy<2", "setuptools<80"]
# replaced = "ZeRO runs only on a GPU, so the script checks the gradient and takes the step around its DynamicLossScaler."
# ///
"""DeepSpeed's loss scaler, on a gradient that is NaN at any scale."""

import torch
from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler
from scripted import Scripted
from witness import Run, check


@check("an_error_ends_the_run")
def two_hundred_batches(run: Run) -> bool:
    model = Scripted([1])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = DynamicLossScaler(init_scale=2**16)
    error = ""
    batches = 0
    while batches < 200 and not error:
        batches += 1
        optimizer.zero_grad()
        scaler.backward(model([torch.nan]))
        overflow = not model.w.grad.div_(scaler.loss_scale).isfinite().all()
        if not overflow:
            optimizer.step()
        try:
            scaler.update_scale(overflow)
        except Exception as raised:  # noqa: BLE001 - the mended release raises a bare Exception
            error = str(raised)
    run.observe("batches tried", batches)
    run.observe("an error names the loss scale", "loss scale" in error)
    run.observe("scale", scaler.loss_scale)
    run.observe("weight", model.w)
    return "loss scale" not in error
