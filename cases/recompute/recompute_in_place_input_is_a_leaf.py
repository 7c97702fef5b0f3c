# /// witness
# python = "3.13"
# bad = ["torch==2.16.0"]
# helpers = ["numpy"]
# ///
"""A segment that begins with an in-place activation, inside torch.utils.checkpoint."""

import torch
from scripted import column, scalar_layer
from torch.utils.checkpoint import checkpoint
from witness import Run, check


@check("a_segment_may_change_its_input", error="a leaf Variable that requires grad is being used in an in-place operation")
def one_checkpointed_pass(run: Run) -> bool:
    front, back = scalar_layer(1), scalar_layer(3)
    segment = torch.nn.Sequential(torch.nn.LeakyReLU(0.5, inplace=True), back)
    checkpoint(segment, front(column([-2, 4])), use_reentrant=True).sum().backward()
    run.observe("front gradient", front.weight.grad)
    run.observe("back gradient", back.weight.grad)
    return front.weight.grad.item() != 9 or back.weight.grad.item() != 3
