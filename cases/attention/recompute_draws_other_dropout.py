# /// witness
# python = "3.13"
# bad = ["torch==2.16.0"]
# helpers = ["numpy"]
# ///
"""Attention's dropout inside torch.utils.checkpoint, with preserve_rng_state=False."""

import torch
from torch.utils.checkpoint import checkpoint
from witness import Run, check


@check("backward_sees_the_same_mask")
def checkpointed_attention(run: Run) -> bool:
    torch.manual_seed(0)
    keys = torch.zeros(1, 1, 64, 64, dtype=torch.bfloat16)
    values = torch.eye(64, dtype=torch.bfloat16).view(keys.shape).requires_grad_()

    def block(given: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.scaled_dot_product_attention(keys[:, :, :1], keys, given, dropout_p=0.5)

    output = checkpoint(block, values, use_reentrant=True, preserve_rng_state=False)
    output.sum().backward()
    kept = output.flatten() != 0
    agree = kept.equal(values.grad[..., 0].flatten() != 0)
    run.observe("some keys are dropped", float(kept.any() and not kept.all()))
    run.observe("the kept keys get the gradient", float(agree))
    return not agree
