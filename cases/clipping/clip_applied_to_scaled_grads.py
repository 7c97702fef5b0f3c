# /// witness
# python = "3.13"
# bad = ["torch==2.16.0"]
# helpers = ["numpy"]
# ///
"""clip_grad_norm_ between a scaled backward pass and GradScaler's step."""

import torch
from scripted import Scripted
from witness import Run, check


@check("clipping_does_not_see_the_scale")
def one_long_gradient_and_one_short(run: Run) -> bool:
    model = Scripted([0, 0])
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    norms = []
    for gradient in ([3, 4], [0.3, 0.4]):
        optimizer.zero_grad()
        scaler.scale(model(gradient)).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item())
        scaler.step(optimizer)
        scaler.update()
    run.observe("norms", norms)
    run.observe("weights", model.w)
    return not model.w.allclose(torch.tensor([-0.9, -1.2]))
