"""The recipe of fine_tune.h in Python, on batches in order. Prints what each step and the final average gave, as JSON."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR
from transformers import BertForSequenceClassification


def validation_loss(model: Any, data: dict[str, torch.Tensor]) -> float:
    with torch.no_grad():
        return float(model.eval()(**data).loss)


def fine_tune(folder: Path, training: Path, validation: Path, steps: int, batch_size: int) -> dict[str, Any]:
    data = load_file(training)
    classes = int(data["labels"].max()) + 1
    model = BertForSequenceClassification.from_pretrained(folder, num_labels=classes, attn_implementation="eager").train()
    torch.manual_seed(1)
    torch.nn.init.normal_(model.classifier.weight, std=0.02)
    torch.nn.init.zeros_(model.classifier.bias)

    weights = list(model.parameters())
    groups = [
        {"params": [w for w in weights if w.dim() > 1]},
        {"params": [w for w in weights if w.dim() == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-4, weight_decay=0.01)
    warmup = (steps + 4) // 5
    phases = [LinearLR(optimizer, 1 / warmup, total_iters=warmup - 1), CosineAnnealingLR(optimizer, steps - warmup)]
    schedule = SequentialLR(optimizer, phases, [warmup])
    average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.8))

    batches = torch.arange(len(data["labels"])).split(batch_size)
    record = []
    for step in range(steps):
        loss = model(**{name: column[batches[step % len(batches)]] for name, column in data.items()}).loss
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(weights, 1.0)
        record.append({"loss": loss.item(), "grad_norm": norm.item(), "rate": optimizer.param_groups[0]["lr"]})
        optimizer.step()
        schedule.step()
        average.update_parameters(model)
    return {"steps": record, "validation_loss": validation_loss(average.module, load_file(validation))}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("folder", "training", "validation"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=32)
    print(json.dumps(fine_tune(**vars(parser.parse_args()))))
