# /// witness
# python = "3.10"
# bad = ["fairscale==0.4.1"]
# good = ["fairscale==0.4.3"]
# helpers = ["torch==2.5.1", "numpy<2"]
# replaced = "CUDA is said to be there, its streams do nothing, and Tensor.cuda() leaves a tensor on the CPU."
# ///
"""The report's model in fp16, under fairscale's ShardedGradScaler, alone and inside FullyShardedDataParallel."""

from functools import partial
from unittest.mock import MagicMock, patch

import torch
from fairscale.nn import FullyShardedDataParallel
from fairscale.optim.grad_scaler import ShardedGradScaler
from torch import nn
from witness import Run, check

REFUSAL = "Attempting to unscale FP16 gradients."


def first_step(run: Run, sharded: bool) -> bool:
    run.join()
    torch.manual_seed(834)
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 2)).half()
    if sharded:
        # Gloo cannot scatter a bucket, which has two dimensions.
        model = FullyShardedDataParallel(model, bucket_cap_mb=0, compute_dtype=torch.half, compute_device=torch.device("cpu"))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    stream = MagicMock()
    with (patch.multiple(torch.cuda, is_available=lambda: True, Stream=stream, current_stream=stream, stream=MagicMock()),
          patch.multiple(torch.Tensor, cuda=lambda tensor: tensor, record_stream=MagicMock())):
        scaler = ShardedGradScaler()
        scaler._device = "cpu"
        scaler.scale(model(torch.randn(64, 32).half()[:2]).sum()).backward()
        scaler.step(optimizer)
    return False


check("a_fp16_gradients_are_accepted", error=REFUSAL)(partial(first_step, sharded=False))
for ranks in (1, 2, 3):
    check(f"d_sharded_over_{ranks}", ranks=ranks, error=REFUSAL)(partial(first_step, sharded=True))
