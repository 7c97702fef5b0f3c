# /// witness
# python = "3.13"
# bad = ["torch==2.16.0"]
# helpers = ["numpy"]
# ///
"""BatchNorm inside torch.utils.checkpoint."""

import torch
from scripted import column
from torch.utils.checkpoint import checkpoint
from witness import Run, check


@check("the_replay_leaves_no_trace")
def one_checkpointed_pass(run: Run) -> bool:
    norm = torch.nn.BatchNorm1d(1)
    checkpoint(norm, column([9, 11]).requires_grad_(), use_reentrant=True).sum().backward()
    run.observe("running mean", norm.running_mean)
    run.observe("batches tracked", norm.num_batches_tracked)
    return norm.num_batches_tracked.item() != 1
