# /// witness
# python = "3.10"
# bad = ["torch==2.5.1"]
# helpers = ["numpy<2"]
# ///
"""MinMaxObserver under DistributedDataParallel, over two steps."""

import torch
from scripted import column, scalar_layer
from torch.ao.quantization import MinMaxObserver
from witness import Run, check


@check("the_maximum_is_over_all_ranks", ranks=2)
def two_steps(run: Run) -> bool:
    run.join()
    observer = MinMaxObserver()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(observer, scalar_layer(1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    for activation in (2 if run.rank == 0 else 10, 1):
        optimizer.zero_grad()
        model(column([activation])).sum().backward()
        optimizer.step()
    run.observe("maximum", observer.max_val)
    return observer.max_val.item() != 10
