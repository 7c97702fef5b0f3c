"""The small models of harness/models.h, for witness scripts. Nothing here stands in for upstream's code."""

from __future__ import annotations

from collections.abc import Sequence

import torch


class Scripted(torch.nn.Module):
    """One parameter, `w`, whose gradient is what you say: times the scale, and rounded to the parameter's type."""

    def __init__(self, initial: Sequence[float], dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.w = torch.nn.Parameter(torch.tensor(initial, dtype=dtype))

    def forward(self, gradient: Sequence[float]) -> torch.Tensor:
        """A loss of 1."""
        # Through a hook, because a product with an infinite gradient would make the loss itself NaN.
        zeros = self.w.double() - self.w.detach().double()
        if zeros.requires_grad:
            zeros.register_hook(lambda scale: scale * torch.as_tensor(gradient, dtype=torch.float64))
        return zeros.sum().float() + 1


def scalar_layer(weight: float) -> torch.nn.Linear:
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(layer.weight, weight)
    return layer


def column(values: Sequence[float]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float32).unsqueeze(1)
