# /// witness
# python = "3.13"
# bad = ["torch==2.16.0"]
# helpers = ["numpy"]
# replaced = "Composer retries only on a GPU, so the script makes the retry, and an optimizer's hook runs out of memory."
# ///
"""PyTorch's GradScaler, asked to repeat an iteration whose step threw."""

import torch
from scripted import Scripted
from witness import Run, check


def run_out_of_memory(*_: object) -> None:
    raise torch.OutOfMemoryError


@check("the_retry_takes_the_step", error="unscale_() has already been called")
def with_a_retry(run: Run) -> bool:
    model = Scripted([0])
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    scaler = torch.amp.GradScaler("cpu")

    def attempt() -> None:
        optimizer.zero_grad()
        scaler.scale(model([1])).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()

    try:
        with optimizer.register_step_pre_hook(run_out_of_memory):
            attempt()
    except torch.OutOfMemoryError:
        run.observe("ran out of memory", True)
    attempt()
    run.observe("weight", model.w)
    return model.w.item() != -1
