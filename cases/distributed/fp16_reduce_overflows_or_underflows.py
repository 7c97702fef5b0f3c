# /// witness
# python = "3.13"
# bad = ["torch==2.16.0"]
# helpers = ["numpy"]
# ///
"""fp16 gradients on four ranks. fairscale's FSDP runs only on a GPU; PyTorch's divides before and after the sum too."""

import torch
from scripted import Scripted
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from witness import Run, check


@check("the_sum_is_in_fp32", ranks=4)
def one_backward_pass(run: Run) -> bool:
    run.join()
    on_each_rank = [32768, 2**-24]
    model = Scripted([0, 0], torch.float16)
    fully_shard(model, mesh=init_device_mesh("cpu", (run.size,)))
    model(on_each_rank).backward()
    mean = model.w.grad.full_tensor()
    run.observe("mean gradient", mean)
    return mean.tolist() != on_each_rank
