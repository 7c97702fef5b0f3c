# /// witness
# python = "3.13"
# bad = ["torch==2.16.0"]
# helpers = ["numpy"]
# ///
"""Optimizer.load_state_dict, given fp32 moments for an fp16 parameter."""

import torch
from scripted import Scripted
from witness import Run, check


@check("the_state_stays_fp32")
def save_and_load(run: Run) -> bool:
    master = Scripted([1])
    before = torch.optim.Adam(master.parameters(), lr=0.25)
    master([2**-10]).backward()
    before.step()
    torch.save(before.state_dict(), "adam.pt")

    model = Scripted([master.w.item()], torch.float16)
    after = torch.optim.Adam(model.parameters(), lr=0.25)
    after.load_state_dict(torch.load("adam.pt"))
    saved, loaded = before.state[master.w], after.state[model.w]
    names = {"steps": "step", "first_moment": "exp_avg", "second_moment": "exp_avg_sq"}
    run.observe("loaded state", {name: loaded[key] for name, key in names.items()})
    return any(loaded[key].item() != saved[key].item() for key in saved)
