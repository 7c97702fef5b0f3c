# /// witness
# python = "3.10"
# bad = ["fairscale==0.4.13"]
# helpers = ["torch==2.5.1", "numpy<2"]
# ///
"""fairscale's sharded optimizer with PyTorch's GradScaler, as in the report. Upstream's remedy is a scaler of its own."""

import math

import torch
from fairscale.nn.data_parallel import ShardedDataParallel
from fairscale.optim import OSS
from scripted import Scripted
from witness import Run, check


class TwoShards(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = Scripted([0])
        self.second = Scripted([0])

    def forward(self, first_gradient: float) -> torch.Tensor:
        return self.first([first_gradient]) + self.second([1])


@check("all_ranks_skip_together", ranks=2, hangs=True)
def an_inf_in_the_first_shard(run: Run) -> bool:
    run.join()
    model = TwoShards()
    optimizer = OSS(model.parameters(), torch.optim.SGD, lr=1)
    parallel = ShardedDataParallel(model, optimizer, reduce_buffer_size=0)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for step in range(2):
        parallel.zero_grad()
        scaler.scale(parallel(math.inf if (step, run.rank) == (0, 0) else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        if step == 0:
            run.observe("scale after the inf", scaler.get_scale())
    torch.distributed.barrier()
    return False
