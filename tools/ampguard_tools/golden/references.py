"""Trains the models of cases/golden with plain PyTorch in fp32, and writes each <name>.reference.json.

Run this file with the Python of `tools/env/install pytorch`. With --check it only says whether the files still hold.
"""

# PyTorch is not installed where mypy runs, so its types are unknown there.
# mypy: allow-subclassing-any, disable-error-code="import-not-found"

import json
import math
import sys
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

STEPS, WARMUP, WINDOW = 40, 4, 3
Step = tuple[float, float, bool, float]


def scattered(sizes: tuple[int, ...], salt: int) -> Tensor:
    index = torch.arange(math.prod(sizes)) + salt * 7919
    mixed = ((index.square() % 1000003) * (index % 9973) + index * 104729) % 65521
    return (mixed.double() / 32760.5 - 1).float().reshape(sizes)


class RunningMean(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 16, num_layers=2), nn.Linear(16, 1)

    def forward(self, index: int, rows: int) -> Tensor:
        inputs = scattered((6, rows, 4), 100 + index)
        targets = inputs[:, :, 0].cumsum(0) / torch.arange(1, 7).unsqueeze(1)
        return functional.mse_loss(self.head(self.lstm(inputs)[0]).squeeze(2), targets)


class Counter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.positions, self.embedding = nn.Parameter(torch.zeros(6, 16)), nn.Embedding(11, 16)
        self.first_norm, self.attend, self.project = nn.LayerNorm(16), nn.Linear(16, 48, bias=False), nn.Linear(16, 16)
        self.second_norm, self.widen, self.narrow = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, index: int, rows: int) -> Tensor:
        tokens = ((scattered((rows, 6), 100 + index) + 1) * 5.5).long()
        stream = self.embedding(tokens) + self.positions
        parts = self.attend(self.first_norm(stream)).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(*parts, is_causal=True)
        stream = stream + self.project(heads.transpose(1, 2).flatten(2))
        stream = stream + self.narrow(functional.gelu(self.widen(self.second_norm(stream))))
        return functional.cross_entropy(stream.flatten(0, 1) @ self.embedding.weight.T, (tokens.flatten() + 1) % 11)


class Brightest(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.first, self.second = (
            nn.Sequential(nn.Conv2d(channels, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)) for channels in (3, 8, 8)
        )
        self.head = nn.Linear(8, 3)

    def forward(self, index: int, rows: int) -> Tensor:
        brightness = scattered((rows, 3), 1000 + index)
        features = functional.silu(self.stem(scattered((rows, 3, 6, 6), 100 + index) + brightness[:, :, None, None]))
        summed = functional.silu(features + self.second(functional.silu(self.first(features))))
        return functional.cross_entropy(self.head(summed.mean((2, 3))), brightness.argmax(1))


def rate_factor(step: int) -> float:
    return (step + 1) / WARMUP if step < WARMUP else (1 + math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))) / 2


def train(model: nn.Module, *optimizers: torch.optim.Optimizer, max_norm: float = math.inf) -> list[Step]:
    for salt, (name, parameter) in enumerate(model.named_parameters(), start=1):
        values = scattered(parameter.shape, salt)
        parameter.data = (
            values / math.sqrt(values[0].numel()) if values.dim() > 1 else values * 0.1 + name.endswith("weight")
        )
    schedules = [torch.optim.lr_scheduler.LambdaLR(optimizer, rate_factor) for optimizer in optimizers]
    curve = []
    for step in range(STEPS):
        rows = {index: 4 + index % 4 for index in range(step * WINDOW, (step + 1) * WINDOW)}
        loss = torch.stack([model(index, count) * count for index, count in rows.items()]).sum() / sum(rows.values())
        model.zero_grad()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
        curve.append((loss.item(), 1.0, True, norm.item()))
    return curve


def train_with_muon(model: Counter) -> list[Step]:
    matrices = [layer.weight for layer in (model.attend, model.project, model.widen, model.narrow)]
    rest = [parameter for parameter in model.parameters() if parameter not in set(matrices)]
    return train(model, torch.optim.Muon(matrices, 0.02), torch.optim.AdamW(rest, 0.005, weight_decay=0.1), max_norm=0.5)


def main(arguments: list[str]) -> None:
    if arguments not in ([], ["--check"]):
        sys.exit(__doc__)
    torch.set_num_threads(1)
    lstm, transformer, resnet = RunningMean(), Counter(), Brightest()
    curves = {
        "lstm": train(lstm, torch.optim.Adam(lstm.parameters(), 0.02, weight_decay=1e-4, amsgrad=True)),
        "transformer": train(
            transformer, torch.optim.AdamW(transformer.parameters(), 0.005, weight_decay=0.1), max_norm=0.5
        ),
        "resnet": train(resnet, torch.optim.SGD(resnet.parameters(), 0.05, momentum=0.9, weight_decay=5e-4, nesterov=True)),
        "muon": train_with_muon(Counter()),
    }
    for name, curve in curves.items():
        file = Path(__file__).resolve().parents[3] / f"cases/golden/{name}.reference.json"
        # PyTorch's Muon orthogonalizes in bf16 even for fp32 weights, so its curve depends more on the processor.
        precision, tolerance = ("bf16", 3e-3) if name == "muon" else ("fp16", 1e-3)
        if arguments:
            recorded = json.loads(file.read_text())["runs"][precision]["steps"]
            torch.testing.assert_close(torch.tensor(curve), torch.tensor(recorded), rtol=tolerance, atol=0)
        else:
            run = {"environment": f"PyTorch {torch.__version__} in fp32", "steps": curve}
            file.write_text(json.dumps({"format": 1, "runs": {precision: run}}).replace("], [", "],\n[") + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
