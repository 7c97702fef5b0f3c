# /// witness
# python = "3.13"
# bad = ["torch==2.16.0"]
# helpers = ["numpy"]
# ///
"""Two heads inside torch.utils.checkpoint, of which the loss uses one."""

import torch
from scripted import column, scalar_layer
from torch.utils.checkpoint import checkpoint
from witness import Run, check


@check("an_unused_head_is_left_alone")
def one_step_with_weight_decay(run: Run) -> bool:
    used, unused = scalar_layer(1), scalar_layer(1)
    optimizer = torch.optim.SGD([used.weight, unused.weight], lr=1, weight_decay=0.5)
    checkpoint(lambda x: (used(x), unused(x)), column([1]).requires_grad_(), use_reentrant=True)[0].sum().backward()
    optimizer.step()
    run.observe("used weight", used.weight)
    run.observe("idle weight", unused.weight)
    run.observe("idle weight has a gradient", unused.weight.grad is not None)
    return unused.weight.grad is not None
