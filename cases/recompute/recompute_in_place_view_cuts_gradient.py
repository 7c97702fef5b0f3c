# /// witness
# python = "3.8"
# bad = ["torch==1.4.0"]
# good = ["torch==1.5.0"]
# helpers = ["numpy<2"]
# ///
"""A block that returns a view which it has changed in place, inside torch.utils.checkpoint."""

from __future__ import annotations

from scripted import column, scalar_layer
from torch.utils.checkpoint import checkpoint
from witness import Run, check


@check("gradients_pass_a_changed_view")
def one_checkpointed_pass(run: Run) -> bool:
    front, back = scalar_layer(1), scalar_layer(2)
    checkpoint(lambda x: back(x).view(-1).relu_(), front(column([-1, 1, 2]))).sum().backward()
    gradients = [0 if layer.weight.grad is None else layer.weight.grad.item() for layer in (front, back)]
    run.observe("front gradient", gradients[0])
    run.observe("back gradient", gradients[1])
    return gradients != [6, 3]
