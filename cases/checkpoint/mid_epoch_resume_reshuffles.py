# /// witness
# python = "3.13"
# bad = ["accelerate==1.15.0"]
# helpers = ["torch==2.16.0", "numpy"]
# ///
"""save_state after two batches of a shuffled loader, then load_state and skip_first_batches."""

import itertools

import torch
from accelerate import Accelerator
from scripted import Scripted
from witness import Run, check

SAMPLES = 16


def new_process(seed: int) -> tuple[Accelerator, torch.utils.data.DataLoader]:
    torch.manual_seed(seed)
    accelerator = Accelerator(cpu=True)
    _, loader = accelerator.prepare(Scripted([0]), torch.utils.data.DataLoader(range(SAMPLES), batch_size=4, shuffle=True))
    return accelerator, loader


@check("the_order_is_that_of_an_unbroken_run")
def killed_and_resumed(run: Run) -> bool:
    accelerator, loader = new_process(41)
    seen = list(itertools.islice(loader, 2))
    accelerator.save_state("run")

    accelerator, loader = new_process(4233)
    accelerator.load_state("run")
    seen += accelerator.skip_first_batches(loader, 2)
    is_whole = sorted(torch.cat(seen).tolist()) == list(range(SAMPLES))
    run.observe("the first epoch has each sample once", is_whole)
    return not is_whole
