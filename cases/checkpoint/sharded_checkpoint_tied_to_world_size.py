# /// witness
# python = "3.10"
# bad = ["deepspeed==0.19.2"]
# helpers = ["torch==2.5.1", "numpy<2", "setuptools"]
# replaced = "DeepSpeed runs on its CPU accelerator, over Gloo, without the shared-memory operator that it would compile."
# ///
"""ZeRO stage 2, saved on two ranks and loaded on three."""

import multiprocessing
import os

import deepspeed
import torch
from scripted import Scripted
from witness import Run, check

GRADIENTS = [[1, 2, 3, 4, 5, 6, 7], [7, 6, 5, 4, 3, 2, 1]]

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def engine_on(run: Run, size: int) -> deepspeed.DeepSpeedEngine:
    os.environ.update(WORLD_SIZE=str(size))
    torch.distributed.init_process_group("gloo", f"file://{run.folder}/ranks{size}", rank=run.rank, world_size=size)
    model = Scripted([0] * 7)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2, "reduce_bucket_size": 64}}
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def train_and_save(run: Run) -> None:
    engine = engine_on(run, 2)
    for gradient in GRADIENTS:
        engine.backward(engine(gradient))
        engine.step()
    engine.save_checkpoint("run")


@check("from_2_ranks_to_3_and_to_1", ranks=3, error="world size of 2 but the current world size is 3")
def resumed_on_three(run: Run) -> bool:
    if run.rank < 2:
        first_job = multiprocessing.get_context("fork").Process(target=train_and_save, args=(run,))
        first_job.start()
        first_job.join()
        assert first_job.exitcode == 0
    engine_on(run, 3).load_checkpoint("run")
    return False
