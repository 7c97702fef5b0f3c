# /// witness
# python = "3.13"
# bad = ["torch==2.16.0"]
# helpers = ["numpy"]
# ///
"""A layer that joins a model which DistributedDataParallel has already wrapped."""

from collections.abc import Sequence

import torch
from scripted import Scripted
from witness import Run, check


class Model(Scripted):
    def forward(self, gradient: Sequence[float]) -> torch.Tensor:
        return super().forward(gradient) + self.head(gradient)


@check("it_is_broadcast_and_reduced_too", ranks=2)
def one_step(run: Run) -> bool:
    run.join()
    model = Model([0])
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    model.head = Scripted([8 if run.rank == 0 else 16])
    optimizer.add_param_group({"params": model.head.parameters()})
    wrapped([1 if run.rank == 0 else 3]).backward()
    optimizer.step()
    run.observe("early weight", model.w)
    run.observe("late weight", model.head.w)
    return model.head.w.item() != 6
