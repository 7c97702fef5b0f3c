# /// witness
# python = "3.10"
# bad = ["transformers==4.44.2"]
# good = ["transformers==4.52.0"]
# helpers = ["torch==2.5.1", "numpy<2", "accelerate==1.6.0"]
# ///
"""The Trainer of transformers on three epochs of five batches, in windows of two."""

import torch
from scripted import scalar_layer
from transformers import Trainer, TrainingArguments
from witness import Run, check


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = scalar_layer(0)
        self.trained = 0

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        self.trained += 1
        return {"loss": self.layer(x).sum()}


@check("every_epoch_is_whole")
def three_epochs(run: Run) -> bool:
    model = Model()
    arguments = TrainingArguments(
        output_dir=".",
        num_train_epochs=3,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        max_grad_norm=0,
        lr_scheduler_type="constant",
        save_strategy="no",
        report_to=[],
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    trainer = Trainer(model, arguments, train_dataset=[{"x": torch.ones(1)}] * 5, optimizers=(optimizer, None))
    trainer.train()
    run.observe("batches trained", model.trained)
    return model.trained != 15
