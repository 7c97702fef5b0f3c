# /// witness
# python = "3.10"
# bad = ["deepspeed==0.19.2"]
# good = ["deepspeed==0.19.3"]
# helpers = ["torch==2.5.1", "numpy<2", "setuptools"]
# replaced = "DeepSpeed runs on its CPU accelerator, over Gloo, without the shared-memory operator that it would compile."
# ///
"""A checkpointed block with a frozen weight under ZeRO stage 3."""

import deepspeed
import torch
from torch.utils.checkpoint import checkpoint
from witness import Run, check

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


class Gain(torch.nn.Module):
    def __init__(self, value: float, trains: bool) -> None:
        super().__init__()
        self.w = torch.nn.Parameter(torch.full((4,), value), requires_grad=trains)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.w


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.block = torch.nn.Sequential(Gain(1.0, trains=True), Gain(2.0, trains=False))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return checkpoint(lambda given: self.block(given).relu(), x, use_reentrant=False).sum()


@check("the_replay_has_whole_weights", ranks=2, error="have different metadata")
def one_step(run: Run) -> bool:
    run.join()
    model = Model()
    optimizer = torch.optim.SGD([model.block[0].w], lr=0.125)
    # By default a parameter as small as these is never released.
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 1000}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero, "zero_allow_untested_optimizer": True}
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    engine.backward(engine(torch.ones(4)))
    engine.step()
    return False
