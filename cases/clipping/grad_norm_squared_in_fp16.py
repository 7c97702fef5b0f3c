# /// witness
# python = "3.10"
# bad = ["fairscale==0.1.1"]
# good = ["fairscale==0.1.3"]
# helpers = ["torch==1.12.1", "numpy<2"]
# ///
"""OSS.clip_grad_norm on fp16 gradients, with one shard."""

import collections.abc

import torch
from scripted import Scripted
from witness import Run, check

# fairscale imports this alias, which torch 1.9 dropped. The torch of its day has too few fp16 operators for a CPU.
torch._six.container_abcs = collections.abc


@check("the_norm_is_finite")
def a_norm_of_5000(run: Run) -> bool:
    from fairscale.optim import OSS

    run.join()
    model = Scripted([0, 0], torch.float16)
    optimizer = OSS(model.parameters(), torch.optim.SGD, lr=1)
    model([3000, 4000]).backward()
    norm = optimizer.clip_grad_norm(1)
    optimizer.step()
    run.observe("norm", norm)
    run.observe("weights", model.w)
    return norm.item() != 5000
