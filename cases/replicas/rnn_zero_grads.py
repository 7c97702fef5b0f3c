# /// witness
# python = "3.8"
# bad = ["torch==1.4.0"]
# good = ["torch==1.5.0"]
# helpers = ["numpy<2"]
# replaced = "The broadcast to GPUs inside replicate() is a clone on the CPU, and the replicas run one after another."
# ///
"""The report's speech model, copied by the replicate() that DataParallel calls."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from witness import Run, check


def clones(tensors: list[Tensor], devices: list[int], detach: bool = False) -> list[list[Tensor]]:
    return [[tensor.clone() for tensor in tensors] for _ in devices]


vars(sys.modules["torch.nn.parallel.replicate"])["_broadcast_coalesced_reshape"] = clones

RECORDED = json.loads((Path(__file__).parents[2] / "lib/testing/reference/blstm_ctc.json").read_text())
TARGETS = ([1, 1, 1], [1, 2, 1, 2], [1, 1, 1, 1, 1], [3, 1, 4, 1, 5, 9])


class Recognizer(nn.Module):
    def __init__(self, cell: str = "lstm", layers: int = 1, packed: bool = True, flattens: bool = False,
                 sizes: Sequence[int] = (128, 1280, 128, 128, 10)) -> None:
        super().__init__()
        channels, features, hidden, projected, classes = sizes
        self.cell, self.packed, self.flattens = cell, packed, flattens
        self.conv1 = nn.Conv2d(1, channels, 3, padding=1)
        self.conv2 = nn.Conv2d(channels, channels, 3, padding=1)
        self.projection = nn.Linear(2 * hidden, projected)
        self.head = nn.Linear(projected, classes)
        self.add_module(cell, getattr(nn, cell.upper())(features, hidden, layers, batch_first=True, bidirectional=True))

    def forward(self, rows: Tensor, lengths: Tensor) -> Tensor:
        maps = nn.functional.max_pool2d(self.conv2(self.conv1(rows.unsqueeze(1)).relu()).relu(), 2, ceil_mode=True)
        frames, cell = maps.transpose(1, 2).flatten(2), getattr(self, self.cell)
        if self.flattens:
            cell.flatten_parameters()
        states, _ = cell(pack_padded_sequence(frames, lengths, batch_first=True) if self.packed else frames)
        if self.packed:
            states, _ = pad_packed_sequence(states, batch_first=True, total_length=frames.size(1))
        return self.head(self.projection(states).tanh()).log_softmax(-1)


def backward_on_two_replicas(run: Run, model: Recognizer, rows: Tensor, lengths: Sequence[int],
                             targets: Sequence[list[int]]) -> dict[str, Tensor]:
    parts = zip(nn.parallel.replicate(model, [0, 1]), rows.chunk(2), torch.tensor(lengths).chunk(2))
    log_probs = torch.cat([replica(*inputs) for replica, *inputs in parts]).transpose(0, 1)
    joined = torch.tensor([label for target in targets for label in target])
    nn.functional.ctc_loss(log_probs, joined, lengths, [len(each) for each in targets], zero_infinity=True).backward()
    gradients = {name: torch.zeros_like(each) if each.grad is None else each.grad for name, each in model.named_parameters()}
    run.observe("has a gradient", {name: each.ne(0).any() for name, each in gradients.items()})
    return gradients


def on_random_weights(run: Run, lengths: Sequence[int] = (10,) * 4, targets: Sequence[list[int]] = TARGETS,
                      **shape: Any) -> bool:
    torch.manual_seed(35806)
    model = Recognizer(**shape)
    gradients = backward_on_two_replicas(run, model, torch.randn(4, 20, 20), lengths, targets)
    recurrent = {name: each for name, each in gradients.items() if name.startswith(model.cell)}
    # Only zeros can be compared on random weights, and anything else would fill the record.
    lost = {name: each for name, each in recurrent.items() if not each.ne(0).any()}
    run.observe("gradient applied with 2 replicas", lost)
    return bool(lost)


def as_tensor(recorded: dict[str, Any]) -> Tensor:
    return torch.tensor(recorded["data"], dtype=torch.float64).view(recorded["shape"])


def on_recorded_weights(run: Run, entry: dict[str, Any]) -> bool:
    model = Recognizer(sizes=(3, 9, 3, 4, 4)).double()
    model.load_state_dict({name: as_tensor(each) for name, each in RECORDED["params"].items()})
    rows = as_tensor(RECORDED["input"])
    gradients = backward_on_two_replicas(run, model, rows, RECORDED["encoded_lengths"], entry["targets"])
    compared = {name: gradients[name] for name in ("conv1.bias", "lstm.bias_hh_l0", "head.bias")}
    run.observe("gradient applied with 2 replicas", compared, absolute=1e-10)
    return not all(each.allclose(as_tensor(entry["grads"][name])) for name, each in gradients.items())


check("a_as_reported")(partial(on_random_weights, lengths=(5,) * 4, targets=[[1] * n for n in (3, 4, 5, 6)], flattens=True))
check("a_every_replica_contributes")(on_random_weights)
for recorded_case in RECORDED["cases"]:
    check(f"b_pytorch_{recorded_case['name']}")(partial(on_recorded_weights, entry=recorded_case))
for kind in ("lstm", "gru", "rnn"):
    narrow = partial(on_random_weights, cell=kind, sizes=(32, 320, 32, 128, 10))
    check(f"c_{kind}_two_layers")(partial(narrow, layers=2))
    check(f"c_{kind}_unpacked")(partial(narrow, packed=False))
