# /// witness
# python = "3.13"
# bad = ["deepspeed==0.19.6"]
# good = ["deepspeed==0.19.7"]
# helpers = ["torch==2.14.1", "numpy", "setuptools"]
# replaced = "DeepSpeed runs on its CPU accelerator, over Gloo, with nothing compiled and with fp16 on any processor."
# ///
"""One step of a configuration that names Muon and no stage of ZeRO."""

import os

import deepspeed
import torch
from scripted import Scripted
from witness import Run, check

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.get_accelerator().is_fp16_supported = lambda: True
torch.compiler.set_stance("force_eager")
os.environ["LOCAL_RANK"] = "0"


@check("the_update_is_orthogonalized")
def one_step(run: Run) -> bool:
    run.join()
    model = Scripted(torch.zeros(2, 2).tolist())
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "Muon", "params": {"lr": 1}},
        "gradient_clipping": 0,
    }
    engine = deepspeed.initialize(model=model, config=config)[0]
    engine.backward(engine([[2, 0], [0, 3]]))
    engine.step()
    run.observe("weight", model.w)
    return model.w.tolist() == [[-2, 0], [0, -3]]
