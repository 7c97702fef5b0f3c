"""Write muon.json, which holds three steps of torch.optim.Muon under each of its options."""

import json
from pathlib import Path
from typing import Any

import torch
from make_reference import encode
from torch import Tensor

SEED = 41
SHAPES = {"tall": (9, 4), "wide": (3, 8), "square": (5, 5), "row": (1, 6)}
OPTIONS: dict[str, dict[str, Any]] = {
    "defaults": {},
    "decay": {"lr": 0.125, "weight_decay": 0.5},
    "no_nesterov": {"lr": 0.125, "nesterov": False},
    "momentum": {"lr": 0.125, "momentum": 0.5, "weight_decay": 0.0},
    "no_momentum": {"lr": 0.125, "momentum": 0.0},
    "cubic": {"lr": 0.125, "ns_coefficients": (1.5, -0.5, 0.0), "ns_steps": 2},
    "no_iteration": {"lr": 0.125, "ns_steps": 0},
    "eps": {"lr": 0.125, "eps": 8.0, "ns_steps": 1},
    "match_rms_adamw": {"lr": 0.125, "adjust_lr_fn": "match_rms_adamw"},
    "spectral_unclamped": {"lr": 0.125, "adjust_lr_fn": "spectral_unclamped"},
}


def draw() -> dict[str, Tensor]:
    """The values are exact in fp16 and bf16, so that weights of each type can replay the same run."""
    return {name: torch.randint(-64, 65, shape) / 32 for name, shape in SHAPES.items()}


def run(start: dict[str, Tensor], gradients: list[dict[str, Tensor]], options: dict[str, Any]) -> dict[str, Any]:
    weights = {name: value.clone().requires_grad_() for name, value in start.items()}
    optimizer = torch.optim.Muon(list(weights.values()), **options)
    for step in gradients:
        for name, weight in weights.items():
            weight.grad = step[name].clone()
        optimizer.step()
    momenta = {name: optimizer.state[weight]["momentum_buffer"] for name, weight in weights.items()}
    return {"options": options, "weights": weights, "momenta": momenta}


def main() -> None:
    torch.set_num_threads(1)
    torch.backends.mkldnn.enabled = False
    torch.manual_seed(SEED)
    start, gradients = draw(), [draw() for _ in range(3)]
    runs = [{"name": name} | run(start, gradients, options) for name, options in OPTIONS.items()]
    document = {
        "source": f"PyTorch {torch.__version__} (CPU)",
        "seed": SEED,
        "start": start,
        "gradients": gradients,
        "runs": runs,
    }
    text = json.dumps(encode(document), allow_nan=False, separators=(",", ":")) + "\n"
    Path(__file__).with_name("muon.json").write_text(text)


if __name__ == "__main__":
    main()
