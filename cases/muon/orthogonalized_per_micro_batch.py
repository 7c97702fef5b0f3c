# /// witness
# python = "3.13"
# bad = ["deepspeed==0.19.6"]
# good = ["deepspeed==0.19.8"]
# helpers = ["torch==2.14.1", "numpy", "setuptools"]
# replaced = "DeepSpeed runs on its CPU accelerator, over Gloo, with nothing compiled and with fp16 on any processor."
# ///
"""One step of Muon under ZeRO stage 3, with two micro-batches on each of two ranks."""

import deepspeed
import torch
from scripted import Scripted
from witness import Run, check

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.get_accelerator().is_fp16_supported = lambda: True
torch.compiler.set_stance("force_eager")


@check("a_window_is_one_update", ranks=2)
def one_window(run: Run) -> bool:
    run.join()
    model = Scripted(torch.zeros(2, 2).tolist())
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 2,
        "optimizer": {"type": "Muon", "params": {"lr": 1, "momentum": 0.5}},
        "gradient_clipping": 0,
        "zero_optimization": {"stage": 3, "reduce_scatter": False, "reduce_bucket_size": 1000},
    }
    engine = deepspeed.initialize(model=model, config=config)[0]
    own = 1 if run.rank == 0 else -1
    for gradient in [[4 + own, 0], [0, 0]], [[0, 0], [0, 6 + own]]:
        engine.backward(engine(gradient))
        engine.step()
    momentum = deepspeed.utils.safe_get_full_optimizer_state(model.w, "momentum_buffer")
    run.observe("momentum", momentum)
    run.observe("weight", deepspeed.utils.safe_get_full_fp32_param(model.w), relative=0.02)
    return momentum.flatten().tolist() != [1, 0, 0, 1.5]
