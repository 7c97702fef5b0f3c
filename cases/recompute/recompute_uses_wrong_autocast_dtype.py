# /// witness
# python = "3.8"
# bad = ["torch==1.10.2"]
# good = ["torch==1.11.0"]
# helpers = ["numpy<1.24", "setuptools<70"]
# replaced = "Two queries claim a GPU so that CUDA's autocast turns on, and the block reads its type, as it casts no CPU tensor."
# ///
"""torch.utils.checkpoint under CUDA's autocast, to each of its types."""

from __future__ import annotations

from unittest.mock import patch

import torch
from scripted import column, scalar_layer
from torch.utils.checkpoint import checkpoint
from witness import Run, check


def type_in_the_replay(dtype: torch.dtype) -> torch.dtype:
    layer = scalar_layer(2)
    types = []

    def block(x: torch.Tensor) -> torch.Tensor:
        assert torch.is_autocast_enabled()
        types.append(torch.get_autocast_gpu_dtype())
        return layer(x)

    with torch.cuda.amp.autocast(dtype=dtype):
        y = checkpoint(block, column([2]).requires_grad_())
    y.sum().backward()
    return types[1]


@check("the_replay_has_the_first_type")
def in_both_types(run: Run) -> bool:
    with patch("torch.cuda.is_available", lambda: True), patch("torch.cuda.is_bf16_supported", lambda: True):
        default, other = type_in_the_replay(torch.float16), type_in_the_replay(torch.bfloat16)
    run.observe("the replay keeps the default type", default == torch.float16)
    run.observe("the replay keeps the other type", other == torch.bfloat16)
    return other != torch.bfloat16
