# /// witness
# python = "3.13"
# bad = ["torch==2.16.0"]
# helpers = ["numpy"]
# ///
"""A weight with a hook, used inside and outside torch.utils.checkpoint."""

import torch
from scripted import column, scalar_layer
from torch.utils.checkpoint import checkpoint
from witness import Run, check


@check("a_hook_sees_the_whole_gradient_once")
def one_layer_used_twice(run: Run) -> bool:
    layer = scalar_layer(1)
    seen = []

    def clamp(gradient: torch.Tensor) -> torch.Tensor:
        seen.append(gradient)
        return gradient.clamp(-1, 1)

    layer.weight.register_hook(clamp)
    layer(checkpoint(layer, column([1]).requires_grad_(), use_reentrant=True)).sum().backward()
    run.observe("calls of the hook", len(seen))
    run.observe("gradient", layer.weight.grad)
    return len(seen) != 1
