# /// witness
# python = "3.13"
# bad = ["ultralytics==8.4.125"]
# helpers = ["torch==2.14.1"]
# ///
"""One step of Ultralytics' Muon on the weight of a 1x1 convolution from 2 channels to 50."""

import runpy
from importlib.metadata import distribution

import torch
from witness import Run, check

# The optimizer's file is run alone, because importing the package writes a file of settings and probes the network.
Muon = runpy.run_path(str(distribution("ultralytics").locate_file("ultralytics/optim/muon.py")))["Muon"]


@check("the_rate_follows_the_flattened_matrix")
def one_step(run: Run) -> bool:
    weight = torch.nn.Parameter(torch.zeros(50, 2, 1, 1))
    optimizer = Muon([weight], lr=1)
    (2 * weight[0, 0] + 3 * weight[1, 1]).sum().backward()
    optimizer.step()
    moved = weight.flatten(1).diagonal()
    run.observe("weight", moved, relative=0.05)
    return bool(moved.abs().max() < 2)
