# /// witness
# python = "3.10"
# bad = ["transformers==4.45.2"]
# good = ["transformers==4.46.0"]
# helpers = ["torch==2.5.1", "numpy<2", "accelerate==1.0.1"]
# ///
"""A window of two sequences, of one token and of three, in the Trainer of transformers."""

import torch
from scripted import Scripted
from transformers import Trainer, TrainingArguments
from witness import Run, check


class LanguageModel(torch.nn.Module):
    """Like the models of transformers, it divides by its own tokens unless the Trainer tells it the window's."""

    def __init__(self) -> None:
        super().__init__()
        self.scripted = Scripted([0])

    def forward(self, gradient: torch.Tensor, labels: torch.Tensor, **loss_kwargs: int) -> dict[str, torch.Tensor]:
        tokens = labels.ne(-100).sum()
        return {"loss": self.scripted(gradient) * tokens / loss_kwargs.get("num_items_in_batch", tokens)}


@check("each_token_weighs_the_same")
def one_window(run: Run) -> bool:
    model = LanguageModel()
    arguments = TrainingArguments(
        str(run.folder),
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        max_steps=1,
        max_grad_norm=0,
        lr_scheduler_type="constant",
        save_strategy="no",
        report_to="none",
        use_cpu=True,
    )
    # A sequence's first token is not predicted, so it has no label.
    window = [{"gradient": 4.0, "labels": [-100, 1]}, {"gradient": 0.0, "labels": [-100, 1, 1, 1]}]
    Trainer(model, arguments, train_dataset=window, optimizers=(torch.optim.SGD(model.parameters(), lr=1), None)).train()
    run.observe("weight", model.scripted.w)
    return model.scripted.w.item() != -1
