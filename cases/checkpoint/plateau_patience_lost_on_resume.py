# /// witness
# python = "3.10"
# bad = ["timm==1.0.32"]
# helpers = ["torch==2.5.1", "numpy<2", "torchvision==0.20.1"]
# ///
"""A new PlateauLRScheduler gets the old one's state after three of five epochs."""

import torch
from scripted import Scripted
from timm.scheduler import PlateauLRScheduler
from witness import Run, check


def final_weight(resume_at: int | None) -> float:
    model = Scripted([0.0])
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    plateau = PlateauLRScheduler(optimizer, decay_rate=0.5, patience_t=2, mode="min")
    for epoch in range(5):
        if epoch == resume_at:
            saved = plateau.state_dict()
            plateau = PlateauLRScheduler(optimizer, decay_rate=0.5, patience_t=2, mode="min")
            plateau.load_state_dict(saved)
        optimizer.zero_grad()
        model([1]).backward()
        optimizer.step()
        plateau.step(epoch + 1, model([1]).item())
    return model.w.item()


@check("the_rate_falls_when_it_would_have")
def resumed_on_a_plateau(run: Run) -> bool:
    assert final_weight(None) == -4.5
    weight = final_weight(3)
    run.observe("weight", weight)
    return weight != -4.5
