# /// witness
# python = "3.13"
# bad = ["torch==2.14.1"]
# good = ["torch==2.15.0"]
# helpers = ["numpy"]
# ///
"""One step of torch.optim.Muon on a bf16 matrix, without Nesterov's momentum."""

import torch
from witness import Run, check


@check("the_momentum_is_the_gradients_average")
def one_step(run: Run) -> bool:
    weight = torch.nn.Parameter(torch.zeros(8, 5, dtype=torch.bfloat16))
    optimizer = torch.optim.Muon([weight], momentum=0.9, nesterov=False)
    weight.sum().backward()
    optimizer.step()
    momentum = optimizer.state[weight]["momentum_buffer"]
    run.observe("momentum", momentum)
    return bool((momentum > 0.11).any())
