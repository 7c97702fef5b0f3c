# /// witness
# python = "3.10"
# bad = ["pytorch-lightning==1.0.8", "lightning==2.2.5"]
# helpers = ["torch==2.5.1", "numpy<2", "setuptools<80"]
# replaced = "CUDA's GradScaler and autocast are the CPU's, and 1.0.8's refusal of AMP on a CPU is taken out."
# ///
"""The thread ran for years. The checks that begin with a_ use the release of its first day, and the others a late one."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import lightning.pytorch as late
import pytorch_lightning as early
import torch
from scripted import Scripted
from torch import Tensor, nn
from torch.utils.data import DataLoader
from witness import Run, check

LOW_SCALE = {"init_scale": 256, "growth_interval": 2}
Step = Callable[[Any], Tensor | None]


def module_of(release: Any, model: nn.Module, optimizer: torch.optim.Optimizer, step: Step, **hooks: Any) -> Any:
    hooks["training_step"] = lambda self, batch, index: step(batch)
    hooks["configure_optimizers"] = lambda self: optimizer
    module = type("Module", (release.LightningModule,), hooks)()
    module.model = model
    return module


def fit_early(model: nn.Module, optimizer: torch.optim.Optimizer, step: Step, batches: list[Any]) -> None:
    def setup_without_refusal(accelerator: Any, module: nn.Module) -> None:
        accelerator.setup_optimizers(module)
        accelerator.trainer.model = module

    early.accelerators.CPUAccelerator.setup = setup_without_refusal
    torch.cuda.amp.GradScaler = partial(torch.amp.GradScaler, "cpu", **LOW_SCALE)
    torch.cuda.amp.autocast = partial(torch.autocast, "cpu", torch.half)
    trainer = early.Trainer(precision=16, max_epochs=1, logger=False, checkpoint_callback=False)
    trainer.fit(module_of(early, model, optimizer, step), DataLoader(batches, None))


def fit_late(module: Any, batches: list[Any], scaler: Any = None, **options: Any) -> None:
    plugins = [late.plugins.MixedPrecision("16-mixed", "cpu", scaler)] if scaler else []
    trainer = late.Trainer(plugins=plugins, max_epochs=1, logger=False, enable_checkpointing=False,
                           enable_progress_bar=False, use_distributed_sampler=False, **options)
    trainer.fit(module, DataLoader(batches, None))


def dirty_data() -> tuple[nn.Module, Step, list[Tensor]]:
    torch.manual_seed(4956)
    model = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.25), nn.Linear(16, 1))
    batches = [torch.randn(8, 4) for _ in range(6)]
    batches[3][5, 2] = math.nan
    return model, lambda rows: nn.functional.mse_loss(model(rows), rows.nansum(1, keepdim=True)), batches


def scripted() -> tuple[Scripted, Step]:
    """A batch is a gradient, or an empty list for no loss."""
    model = Scripted([0])
    return model, lambda batch: model([1]) * batch[0] if batch else None


@check("a_no_loss_leaves_no_trace", error="No inf checks were recorded")
def none_for_a_nan(run: Run) -> bool:
    model, step, batches = dirty_data()
    fit_early(model, torch.optim.Adam(model.parameters(), 0.01),
              lambda rows: None if (loss := step(rows)) is None or loss.isnan() else loss, batches)
    return False


@check("a_no_loss_takes_no_step", error="No inf checks were recorded")
def none_between_two(run: Run) -> bool:
    model, step = scripted()
    fit_early(model, torch.optim.SGD(model.parameters(), 1, momentum=0.5), step, [[1], [], [2]])
    return False


@check("b_the_scaler_sees_each_overflow")
def zeroed_gradients(run: Run) -> bool:
    torch.manual_seed(41)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, weight_decay=0.02)
    truth, scaler, overflows = torch.randn(8, 1) / 2, torch.amp.GradScaler("cpu", growth_interval=20), []

    def zero_if_non_finite(module: nn.Module) -> None:
        overflows.append(not all(each.grad.isfinite().all() for each in module.parameters()))
        if overflows[-1]:
            module.zero_grad(set_to_none=False)

    module = module_of(late, model, optimizer, lambda rows: nn.functional.mse_loss(model(rows), rows.float() @ truth),
                       on_after_backward=zero_if_non_finite)
    fit_late(module, [torch.randn(16, 8) for _ in range(640)], scaler)
    run.observe("steps that overflowed", sum(overflows), relative=0.1)
    run.observe("final scale", scaler.get_scale())
    return scaler.get_scale() >= 2**24


def one_window(run: Run, batches: list[list[float]], right: float) -> bool:
    model, step = scripted()
    module = module_of(late, model, torch.optim.SGD(model.parameters(), 1), step)
    fit_late(module, batches, torch.amp.GradScaler("cpu", 256), accumulate_grad_batches=4)
    run.observe("applied gradient", -model.w)
    return not math.isclose(-model.w.item(), right, rel_tol=1e-6)


check("c_no_loss_last")(partial(one_window, batches=[[1], [2], [4], []], right=7 / 3))
check("c_no_loss_first")(partial(one_window, batches=[[], [2], [4], [8]], right=14 / 3))
check("c_nan_loss_inside")(partial(one_window, batches=[[1], [2], [math.nan], [8]], right=11 / 3))


def two_ranks(run: Run, accumulate: int, fp16: bool) -> bool:
    run.join()
    model, step = scripted()

    def observe(module: nn.Module, outputs: Any, batch: Any, index: int) -> None:
        if accumulate == 1 and index == 1 + run.rank:
            run.observe("gradient of different batches", model.w.grad)

    module = module_of(late, model, torch.optim.SGD(model.parameters(), 1), step, on_train_batch_end=observe)
    fit_late(module, [[10], [], [40], [80]] if run.rank else [[1], [2], [4], [8]],
             torch.amp.GradScaler("cpu", 256) if fp16 else None,
             accumulate_grad_batches=accumulate, strategy="ddp", devices=2)
    torch.distributed.barrier()
    run.observe("w", model.w)
    return not math.isclose(model.w.item(), -13 / 3 - 33, rel_tol=1e-6)


check("d_one_rank_has_no_loss", ranks=2, hangs=True)(partial(two_ranks, accumulate=1, fp16=False))
check("d_with_accumulation_and_amp", ranks=2)(partial(two_ranks, accumulate=2, fp16=True))


@check("e_bf16_still_needs_the_skip")
def nan_in_bf16(run: Run) -> bool:
    model, step, batches = dirty_data()
    fit_late(module_of(late, model, torch.optim.Adam(model.parameters(), 0.01), step), batches, precision="bf16-mixed")
    run.observe("model with the batch", dict(model.state_dict()))
    return not all(each.isfinite().all() for each in model.parameters())
