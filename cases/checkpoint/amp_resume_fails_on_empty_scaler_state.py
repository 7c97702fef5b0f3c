# /// witness
# python = "3.13"
# bad = ["torch==2.16.0"]
# helpers = ["numpy"]
# ///
"""The state of a GradScaler that is off goes into one that is on. The report's error is PyTorch's own."""

import torch
from scripted import Scripted
from witness import Run, check


def job(amp: bool, resumed: bool) -> float:
    model = Scripted([0.0])
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    scaler = torch.amp.GradScaler("cpu", enabled=amp)
    if resumed:
        saved = torch.load("run")
        model.load_state_dict(saved["model"])
        scaler.load_state_dict(saved["scaler"])
    scaler.scale(model([0.25])).backward()
    scaler.step(optimizer)
    scaler.update()
    torch.save({"model": model.state_dict(), "scaler": scaler.state_dict()}, "run")
    return model.w.item()


@check("the_run_goes_on_at_a_fresh_scale", error="source state dict is empty")
def turned_on_at_the_resume(run: Run) -> bool:
    job(amp=False, resumed=False)
    return job(amp=True, resumed=True) != -0.5
