# /// witness
# python = "3.13"
# bad = ["torch==2.16.0"]
# helpers = ["numpy"]
# replaced = "DataParallel's copies between GPUs are copies on the CPU, and its replicas run in turn."
# ///
"""A GRU on packed sequences under DataParallel, with the lengths in a list."""

import torch
from cpu_data_parallel import CpuDataParallel
from torch.nn.utils.rnn import pack_padded_sequence
from witness import Run, check


class Encoder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gru = torch.nn.GRU(2, 3)

    def forward(self, padded: torch.Tensor, lengths: list[int]) -> torch.Tensor:
        return self.gru(pack_padded_sequence(padded, lengths, batch_first=True))[1][0]


@check("lengths_are_split_with_their_rows", error="Expected `len(lengths)` to be equal to batch_size")
def four_sequences(run: Run) -> bool:
    run.observe("last states", CpuDataParallel(Encoder())(torch.randn(4, 5, 2), [5, 4, 2, 1]))
    return False
