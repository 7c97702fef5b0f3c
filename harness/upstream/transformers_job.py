"""Sets up the Trainer of transformers on a scripted model, for witness scripts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from scripted import Scripted


class Model(torch.nn.Module):
    """The loss is always 1, and its gradient is the mean of the batch's rows."""

    def __init__(self) -> None:
        super().__init__()
        self.scripted = Scripted([0.0])
        self.rows_seen: list[int] = []

    def forward(self, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        self.rows_seen += labels.tolist()
        return {"loss": self.scripted([labels.double().mean().item()])}


class InOrder(transformers.Trainer):
    def _get_train_sampler(self) -> torch.utils.data.Sampler:
        return torch.utils.data.SequentialSampler(self.train_dataset)


def trainer_on(rows: Sequence[int], callbacks: Sequence[Any] = (), **arguments: Any) -> InOrder:
    """With SGD at rate 1 and no clipping. It saves into the current folder."""
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    constant = transformers.get_constant_schedule(optimizer)
    data = [{"labels": row} for row in rows]
    options = transformers.TrainingArguments(".", use_cpu=True, max_grad_norm=0, report_to=[], **arguments)
    return InOrder(
        model, options, train_dataset=data, eval_dataset=data, callbacks=list(callbacks), optimizers=(optimizer, constant)
    )
