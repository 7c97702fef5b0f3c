# /// witness
# python = "3.10"
# bad = ["torch==1.12.1"]
# helpers = ["numpy<2"]
# replaced = "The operator ran only on a GPU, so this runs the CPU copy of its rule in ShardedGradScaler; cuda() does nothing."
# ///
"""Five steps with a tiny gradient, from a scale near the top of fp32."""

import math

import torch
from scripted import Scripted
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from witness import Run, check


@check("as_before_2_1")
def five_steps(run: Run) -> bool:
    run.join()
    torch.cuda.amp.grad_scaler.amp_definitely_not_available = lambda: False
    torch.Tensor.cuda = lambda tensor: tensor
    model = Scripted([0])
    optimizer = torch.optim.SGD(model.parameters(), lr=2.0**100)
    applied = []
    scaler = ShardedGradScaler(init_scale=2.0**126, growth_interval=1)
    for _ in range(5):
        before = model.w.item()
        optimizer.zero_grad()
        scaler.scale(model([2.0**-100])).backward()
        scaler.step(optimizer)
        scaler.update()
        applied.append(model.w.item() != before)
    run.observe("scale", scaler.get_scale())
    run.observe("steps applied", sum(applied))
    run.observe("weight", model.w)
    return math.isinf(scaler.get_scale())
