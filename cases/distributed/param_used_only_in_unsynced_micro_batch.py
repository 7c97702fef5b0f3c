# /// witness
# python = "3.10"
# bad = ["torch==1.12.1"]
# good = ["torch==2.4.0"]
# helpers = ["numpy<2"]
# ///
"""A window of two micro-batches under DistributedDataParallel, the first inside no_sync()."""

import torch
from scripted import Scripted
from torch.nn.parallel import DistributedDataParallel
from witness import Run, check


class Branches(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.early = Scripted([0])
        self.late = Scripted([0])

    def forward(self, early: bool, gradient: float) -> torch.Tensor:
        return (self.early if early else self.late)([gradient])


@check("it_is_reduced_too", ranks=2)
def one_window(run: Run) -> bool:
    run.join()
    model = Branches()
    parallel = DistributedDataParallel(model, find_unused_parameters=True)
    with parallel.no_sync():
        (parallel(True, (2, 6)[run.rank]) / 2).backward()
    (parallel(False, (1, 3)[run.rank]) / 2).backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    weights = [model.early.w.item(), model.late.w.item()]
    run.observe("early and late weight", weights)
    return weights != [-2, -1]
