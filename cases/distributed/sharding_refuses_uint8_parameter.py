# /// witness
# python = "3.10"
# bad = ["torch==2.5.1"]
# helpers = ["numpy<2"]
# ///
"""FullyShardedDataParallel around a block with frozen uint8 codes and an fp32 adapter."""

import torch
from torch.distributed.fsdp import FullyShardedDataParallel
from witness import Run, check


class Block(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.codes = torch.nn.Parameter(torch.tensor([1, 2, 3, 250], dtype=torch.uint8), requires_grad=False)
        self.adapter = torch.nn.Parameter(torch.zeros(4))


@check("the_adapter_trains_and_the_codes_stay", ranks=2, error="Cannot flatten integer dtype tensors")
def wrapping(run: Run) -> bool:
    run.join()
    FullyShardedDataParallel(Block(), device_id=torch.device("cpu"), use_orig_params=True)
    return False
