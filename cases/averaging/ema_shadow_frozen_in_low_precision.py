# /// witness
# python = "3.8"
# bad = ["fairseq==0.12.2"]
# helpers = ["torch==1.10.2", "torchaudio==0.10.2", "numpy<1.24", "setuptools<70"]
# ///
"""fairseq's EMA of a bf16 model. The extension has no release on PyPI, and its own class is this one with few changes."""

from __future__ import annotations

import torch
from fairseq.dataclass.configs import EMAConfig
from fairseq.models.ema import EMA
from scripted import Scripted
from witness import Run, check

DECAY = 0.999
UPDATES = 1000


@check("the_average_follows_the_weight")
def the_weight_moves_once(run: Run) -> bool:
    model = Scripted([1], torch.bfloat16)
    ema = EMA(model, EMAConfig(ema_decay=DECAY))
    model.w.detach().fill_(2)
    for _ in range(UPDATES):
        ema.step(model)
    average = ema.get_model().w
    run.observe("average", average)
    return abs(average.item() - (2 - DECAY**UPDATES)) > 1e-3
