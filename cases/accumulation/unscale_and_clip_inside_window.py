# /// witness
# python = "3.10"
# bad = ["accelerate==0.12.0"]
# helpers = ["torch==2.5.1", "numpy<2", "setuptools<80"]
# replaced = "The Accelerator is given a GradScaler for the CPU, because it makes its own only on a GPU."
# ///
"""The report's loop, which clips inside Accelerator.accumulate()."""

import torch
from accelerate import Accelerator
from scripted import Scripted
from witness import Run, check


def one_window(run: Run, accelerator: Accelerator) -> bool:
    model = Scripted([0])
    optimizer = accelerator.prepare(torch.optim.SGD(model.parameters(), lr=1))
    for gradient in (20, -19):
        with accelerator.accumulate(model):
            accelerator.backward(model([gradient]))
            accelerator.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
    run.observe("weight", model.w)
    return model.w.item() != -0.5


@check("with_a_scale", error="unscale_() has already been called")
def with_a_scale(run: Run) -> bool:
    accelerator = Accelerator(gradient_accumulation_steps=2)
    accelerator.state.mixed_precision = "fp16"
    accelerator.native_amp = True
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=8)
    return one_window(run, accelerator)


@check("with_no_scale")
def with_no_scale(run: Run) -> bool:
    return one_window(run, Accelerator(gradient_accumulation_steps=2))
