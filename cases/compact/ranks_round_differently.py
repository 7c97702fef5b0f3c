# /// witness
# python = "3.13"
# bad = ["adv-optm==1.2.1"]
# good = ["adv-optm==1.2.2"]
# helpers = ["torch==2.14.1", "numpy"]
# ///
"""AdamW_adv with its default stochastic rounding under DistributedDataParallel, with a seed for each rank."""

import torch
from adv_optm import AdamW_adv
from scripted import Scripted
from torch.nn.parallel import DistributedDataParallel
from witness import Run, check


@check("the_replicas_stay_equal", ranks=2)
def four_steps(run: Run) -> bool:
    run.join()
    torch.manual_seed(run.rank)
    model = Scripted([1] * 32, torch.bfloat16)
    replica = DistributedDataParallel(model)
    optimizer = AdamW_adv(model.parameters(), lr=0.1)
    for _ in range(4):
        optimizer.zero_grad()
        replica([1] * 32).backward()
        optimizer.step()
    run.observe("weights", model.w)
    of_first_rank = model.w.detach().float()
    torch.distributed.broadcast(of_first_rank, src=0)
    return not torch.equal(model.w.float(), of_first_rank)
