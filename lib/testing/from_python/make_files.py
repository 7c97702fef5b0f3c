"""Write the files that README.md describes."""

import io
import json
import subprocess
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.optim import lr_scheduler as schedules

HERE = Path(__file__).resolve().parent


def write_json(name: str, value: Any) -> None:
    text = json.dumps(value, default=lambda tensor: {"shape": list(tensor.shape), "data": tensor.flatten().tolist()})
    (HERE / name).write_text(text + "\n", encoding="utf-8")


def write_types() -> None:
    names = ["float64", "float32", "float16", "bfloat16", "float8_e5m2", "float8_e4m3fn", "float8_e8m0fnu", "complex64", "bool"]
    names += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
    tensors = {name: torch.tensor([[1.0, 2.0], [4.0, 8.0]]).to(getattr(torch, name)) for name in names}
    tensors["packed"] = torch.tensor([[0x42, 0x76]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    tensors |= {"größe": torch.tensor(3.0), "empty": torch.ones(0, 3)}
    save_file(tensors, HERE / "types.safetensors", {"note": 'a "quoted"\né'})


def write_bert() -> None:
    folder = HERE / "bert"
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(vocab_size=20, max_position_embeddings=8, initializer_range=0.5, **sizes, **no_dropout)
    transformers.BertModel(config).save_pretrained(folder, max_shard_size="3KB")
    files = [folder / "training.safetensors", folder / "validation.safetensors"]
    for file, rows in zip(files, (14, 6), strict=True):
        mask = (torch.arange(6) < torch.randint(2, 7, (rows, 1))).long()
        tokens = torch.randint(1, 20, (rows, 6)) * mask
        save_file({"input_ids": tokens, "attention_mask": mask, "labels": torch.arange(rows) % 3}, file)
    recipe = HERE.parents[1] / "examples" / "fine_tune.py"
    (HERE / "bert.json").write_bytes(subprocess.check_output([sys.executable, recipe, folder, *files, "--batch-size=4"]))


class Scripted(nn.Module):
    rows_seen: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Linear(3, 4)
        self.norm = nn.BatchNorm1d(4)
        self.lstm = nn.LSTM(4, 4)
        self.drop = nn.Dropout(0.5)
        self.last = nn.Linear(4, 1)
        self.register_buffer("rows_seen", torch.zeros(()))
        self.calls = 0

    def forward(self, x: Tensor, noisy: bool = False) -> Tensor:
        if self.training:
            self.rows_seen = self.rows_seen + x.size(0)
        states = self.lstm(self.norm(self.first(x)).unsqueeze(0))[0][0]
        return self.last(self.drop(states) if noisy else states)

    @torch.jit.export
    def count(self) -> int:
        self.calls += 1
        return self.calls


class OpensAutocast(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return x @ x


def save_script(script: Any, name: str) -> None:
    """The debugging information would hold the paths of the machine that wrote it."""
    whole = io.BytesIO()
    torch.jit.save(script, whole)
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(HERE / name, "w") as target:
        for entry in source.infolist():
            if not entry.filename.endswith(".debug_pkl"):
                target.writestr(zipfile.ZipInfo(entry.filename), source.read(entry), entry.compress_type)


def write_scripts() -> None:
    model = Scripted()
    save_script(torch.jit.script(model), "scripted.pt")
    save_script(torch.jit.trace(nn.Sequential(nn.Linear(3, 4), nn.Dropout()).eval(), torch.ones(2, 3)), "traced.pt")
    save_script(torch.jit.script(OpensAutocast()), "opens_autocast.pt")
    inputs, targets = torch.randn(3, 5, 3), torch.randn(3, 5, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for x, y in zip(inputs, targets, strict=True):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
    trained = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    loss = nn.functional.mse_loss(model.eval()(inputs[0]), targets[0]).item()
    torch.optim.swa_utils.update_bn(inputs, model)
    refreshed = model.norm.state_dict()
    write_json("scripted.json", {"inputs": inputs, "targets": targets, "trained": trained, "eval_loss": loss, "refreshed": refreshed})


class Hooked(nn.Module):
    """Its BatchNorm has two names."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(2)
        self.layers = nn.Sequential(self.norm)
        self.seen = [0]
        self.device = torch.device("cpu")
        self.label = "hooked"

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)

    @torch.jit.export
    def note(self) -> None:
        self.seen[0] += 1


def tenth_of_input(module: Any, inputs: tuple[Tensor]) -> tuple[Tensor]:
    return (inputs[0] * 0.1,)


def output_plus_input(module: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output + inputs[0]


def write_odd_scripts() -> None:
    hooked = Hooked()
    hooked.register_forward_pre_hook(tenth_of_input)
    hooked.register_forward_hook(output_plus_input)
    save_script(torch.jit.script(hooked), "hooked.pt")
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8), 1, enable_nested_tensor=False)
    save_script(torch.jit.script(encoder), "encoder.pt")


def course(build: Callable[[Any], Any], metrics: list[float] | None = None) -> list[list[float]]:
    """Both groups' rates and the first's momentum, at each of 20 steps."""
    groups = [{"params": [nn.Parameter(torch.ones(1))], "lr": rate} for rate in (0.5, 0.125)]
    optimizer = torch.optim.SGD(groups, momentum=0.5)
    schedule = build(optimizer)
    rows = []
    for step in range(20):
        rows.append([group["lr"] for group in optimizer.param_groups] + [optimizer.param_groups[0]["momentum"]])
        optimizer.step()
        schedule.step(*([metrics[step]] if metrics else []))
    return rows


def write_schedules() -> None:
    def warmed(then: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda o: schedules.SequentialLR(o, [schedules.LinearLR(o, 1 / 4, total_iters=3), then(o)], [4])

    metrics = [5, 4, 4, 3.9999, 4.1, 3, 3, 3, 3, 3, 2.9, 3, 3, 3, 3, 3, 3, 3, 3, 3]
    plateau = schedules.ReduceLROnPlateau
    write_json(
        "schedules.json",
        {
            "cosine": course(warmed(lambda o: schedules.CosineAnnealingLR(o, 16))),
            "linear": course(warmed(lambda o: schedules.LinearLR(o, 1, 0.25, total_iters=10))),
            "constant": course(lambda o: schedules.LinearLR(o, 1 / 4, total_iters=3)),
            "cosine_from_zero": course(lambda o: transformers.get_cosine_schedule_with_warmup(o, 4, 20)),
            "linear_from_zero": course(lambda o: transformers.get_linear_schedule_with_warmup(o, 4, 15)),
            "function": course(lambda o: schedules.LambdaLR(o, lambda step: 1 / (step + 2))),
            "step": course(lambda o: schedules.StepLR(o, 3, 0.5)),
            "exponential": course(lambda o: schedules.ExponentialLR(o, 0.9)),
            "chained": course(lambda o: schedules.ChainedScheduler([schedules.LinearLR(o, 1 / 4, total_iters=3), schedules.ExponentialLR(o, 0.9)])),
            "one_cycle": course(lambda o: schedules.OneCycleLR(o, [0.5, 0.125], total_steps=20)),
            "three_phases": course(
                lambda o: schedules.OneCycleLR(o, 2, 20, pct_start=0.22, anneal_strategy="linear", three_phase=True, cycle_momentum=False)
            ),
            "metrics": metrics,
            "plateau": course(lambda o: plateau(o, factor=0.5, patience=2, cooldown=1, min_lr=0.05), metrics),
            "plateau_max": course(lambda o: plateau(o, "max", patience=3, threshold=0.5, threshold_mode="abs"), [-m for m in metrics]),
        },
    )


if __name__ == "__main__":
    torch.manual_seed(41)
    write_types()
    write_bert()
    write_scripts()
    write_schedules()
    write_odd_scripts()
