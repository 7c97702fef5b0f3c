# /// witness
# python = "3.8"
# bad = ["fairseq==0.12.2"]
# helpers = ["torch==1.10.2", "torchaudio==0.10.2", "numpy<1.24", "setuptools<70"]
# ///
"""fairseq's FP16Optimizer, restarted after three steps. metaseq is a fork of fairseq, and the report points at this scaler."""

from __future__ import annotations

from argparse import Namespace

import torch
from fairseq.dataclass.configs import CommonConfig
from fairseq.optim import FP16Optimizer
from scripted import Scripted
from witness import Run, check


@check("the_scale_grows_on_time")
def three_steps_and_one(run: Run) -> bool:
    config = Namespace(
        common=CommonConfig(fp16_init_scale=1024, fp16_scale_window=4, fp16_no_flatten_grads=True),
        optimizer=Namespace(optimizer="sgd", lr=[1], momentum=0, weight_decay=0),
    )
    for steps in (3, 1):
        model = Scripted([0], torch.float16)
        optimizer = FP16Optimizer.build_optimizer(config, list(model.parameters()))
        if steps == 1:
            optimizer.load_state_dict(torch.load("run"))
        for _ in range(steps):
            optimizer.zero_grad()
            optimizer.backward(model([1]))
            optimizer.step()
        torch.save(optimizer.state_dict(), "run")
    run.observe("scale after step 4", optimizer.scaler.loss_scale)
    return optimizer.scaler.loss_scale != 2048
