# /// witness
# python = "3.10"
# bad = ["transformers==4.26.1"]
# good = ["transformers==4.27.0"]
# helpers = ["torch==2.5.1", "numpy<2"]
# ///
"""The Trainer of transformers on epochs of three batches, in windows of two."""

import torch
from scripted import scalar_layer
from transformers import Trainer, TrainingArguments
from witness import Run, check


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = scalar_layer(0)

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": self.layer(x).sum()}


@check("each_step_is_a_mean")
def three_steps(run: Run) -> bool:
    model = Model()
    arguments = TrainingArguments(
        output_dir=".",
        max_steps=3,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        max_grad_norm=0,
        lr_scheduler_type="constant",
        save_strategy="no",
        report_to=[],
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    trainer = Trainer(model, arguments, train_dataset=[{"x": torch.ones(1)}] * 3, optimizers=(optimizer, None))
    trainer.train()
    run.observe("steps applied", trainer.state.global_step)
    run.observe("weight", model.layer.weight)
    return model.layer.weight.item() != -3
