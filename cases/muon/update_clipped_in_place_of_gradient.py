# /// witness
# python = "3.13"
# bad = ["deepspeed==0.19.6"]
# helpers = ["torch==2.14.1", "numpy", "setuptools"]
# replaced = "DeepSpeed runs on its CPU accelerator, over Gloo, with nothing compiled and with fp16 on any processor."
# ///
"""One step of Muon under ZeRO stage 1, with a gradient whose norm is twice the threshold."""

import os

import deepspeed
import torch
from scripted import Scripted
from witness import Run, check

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.get_accelerator().is_fp16_supported = lambda: True
torch.compiler.set_stance("force_eager")
os.environ["LOCAL_RANK"] = "0"


@check("clipping_comes_before_the_momentum")
def one_step(run: Run) -> bool:
    run.join()
    model = Scripted(torch.zeros(16, 16).tolist())
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "Muon", "params": {"lr": 1, "momentum": 0.5}},
        "gradient_clipping": 1,
        "zero_optimization": {"stage": 1, "reduce_bucket_size": 1000},
    }
    engine = deepspeed.initialize(model=model, config=config)[0]
    engine.backward(engine((torch.eye(16) / 2).tolist()))
    engine.step()
    (state,) = engine.basic_optimizer.state.values()
    run.observe("norm", engine.get_global_grad_norm(), relative=0.02)
    run.observe("momentum", state["momentum_buffer"].view(16, 16).diagonal())
    run.observe("weight", model.w.diagonal(), relative=1e-5)
    return abs(model.w.norm().item() - 1) < 1e-3
