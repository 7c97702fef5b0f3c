"""Python's DataParallel on a CPU, for witness scripts. It works from torch 1.4 on.

Its forward, and the scatter, replicate and gather that it calls, are upstream's own. A script that uses it has this header:

    replaced = "DataParallel's copies between GPUs are copies on the CPU, and its replicas run in turn."
"""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch


def scatter(devices: Sequence[int], _sizes: None, dim: int, whole: torch.Tensor) -> Sequence[torch.Tensor]:
    return whole.chunk(len(devices), dim)


def gather(_device: int, dim: int, *parts: torch.Tensor) -> torch.Tensor:
    return torch.stack(parts) if dim == 0 and all(part.dim() == 0 for part in parts) else torch.cat(parts, dim)


def broadcast(devices: Sequence[int], *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
    # As on GPUs, the first device gets the model's own memory, and the others get copies.
    return tuple(each.view_as(each) if device == devices[0] else each.clone() for device in devices for each in tensors)


def broadcast_detached(tensors: Sequence[torch.Tensor], devices: Sequence[int]) -> list[Sequence[torch.Tensor]]:
    return [[each if device == devices[0] else each.detach().clone() for each in tensors] for device in devices]


class CpuDataParallel(torch.nn.DataParallel):
    def __init__(self, module: torch.nn.Module, replicas: int = 2, dim: int = 0) -> None:
        super().__init__(module)
        self.dim = dim
        self.device_ids = list(range(replicas))
        self.output_device = 0
        self.src_device_obj = torch.device("cpu")
        functions = import_module("torch.nn.parallel._functions")
        functions.Scatter.apply = staticmethod(scatter)
        functions.Gather.apply = staticmethod(gather)
        functions.Broadcast.apply = staticmethod(broadcast)
        functions.comm.broadcast_coalesced = broadcast_detached

    def parallel_apply(self, replicas: Sequence[Any], inputs: Sequence[Any], kwargs: Sequence[Any]) -> list[Any]:
        # Upstream's threads each begin by choosing a GPU.
        return [replica(*given, **named) for replica, given, named in zip(replicas, inputs, kwargs)]
