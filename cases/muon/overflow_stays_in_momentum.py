# /// witness
# python = "3.13"
# bad = ["deepspeed==0.19.6"]
# good = ["deepspeed==0.19.7"]
# helpers = ["torch==2.14.1", "numpy", "setuptools"]
# replaced = "DeepSpeed runs on its CPU accelerator, over Gloo, with nothing compiled and with fp16 on any processor."
# ///
"""Muon in fp16 under ZeRO stage 2, with a gradient that overflows only at the first loss scale."""

import os

import deepspeed
import torch
from scripted import Scripted
from witness import Run, check

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.get_accelerator().is_fp16_supported = lambda: True
torch.compiler.set_stance("force_eager")
os.environ["LOCAL_RANK"] = "0"


@check("training_goes_on_after_an_overflow")
def four_batches(run: Run) -> bool:
    run.join()
    model = Scripted(torch.zeros(2, 2).tolist())
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "Muon", "params": {"lr": 1}},
        "gradient_clipping": 0,
        "fp16": {"enabled": True, "hysteresis": 1},
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000},
    }
    engine = deepspeed.initialize(model=model, config=config)[0]
    for _ in range(4):
        engine.backward(engine([[1, 0], [0, 1.5]]))
        engine.step()
    (state,) = engine.basic_optimizer.state.values()
    run.observe("steps applied", 4 - engine.skipped_steps)
    run.observe("scale", engine.optimizer.loss_scale)
    run.observe("the momentum is finite", state["momentum_buffer"].isfinite().all())
    run.observe("weight", model.w)
    return not state["momentum_buffer"].isfinite().all()
