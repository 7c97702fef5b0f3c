# /// witness
# python = "3.13"
# bad = ["adv-optm==2.5.16"]
# helpers = ["torch==2.14.1", "numpy"]
# ///
"""AdamW_adv with stochastically rounded moments, saved halfway. This package shares the fault reported in OneTrainer."""

import torch
from adv_optm import AdamW_adv
from scripted import Scripted
from witness import Run, check


def start() -> tuple[Scripted, torch.optim.Optimizer]:
    model = Scripted([1] * 32, torch.bfloat16)
    return model, AdamW_adv(model.parameters(), lr=0.1, state_precision="bf16_sr")


def two_steps(model: Scripted, optimizer: torch.optim.Optimizer) -> None:
    for _ in range(2):
        optimizer.zero_grad()
        model([1] * 32).backward()
        optimizer.step()


@check("a_resume_is_exact")
def resuming(run: Run) -> bool:
    model, optimizer = start()
    two_steps(model, optimizer)
    torch.save([model.state_dict(), optimizer.state_dict(), torch.get_rng_state()], run.folder / "halfway")
    two_steps(model, optimizer)

    new_model, new_optimizer = start()
    weights, state, generator = torch.load(run.folder / "halfway")
    new_model.load_state_dict(weights)
    new_optimizer.load_state_dict(state)
    torch.set_rng_state(generator)
    two_steps(new_model, new_optimizer)
    run.observe("weights", model.w)
    run.observe("resumed weights", new_model.w)
    return not torch.equal(model.w, new_model.w)
