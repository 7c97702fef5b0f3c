# /// witness
# python = "3.13"
# bad = ["torch==2.16.0"]
# helpers = ["numpy"]
# replaced = "DataParallel's copies between GPUs are copies on the CPU, and its replicas run in turn."
# ///
"""A model that packs and unpacks its sequences, under DataParallel."""

import torch
from cpu_data_parallel import CpuDataParallel
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from witness import Run, check


class Packing(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gru = torch.nn.GRU(2, 3, batch_first=True)

    def forward(self, sequences: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        output, _ = self.gru(pack_padded_sequence(sequences, lengths, batch_first=True))
        return pad_packed_sequence(output, batch_first=True)[0]


# The words are those of the CPU's concatenation. A gather between GPUs refuses the same shapes in its own.
@check("outputs_are_padded_to_the_longest", error="Expected size 5 but got size 2")
def two_replicas(run: Run) -> bool:
    CpuDataParallel(Packing())(torch.randn(4, 5, 2), torch.tensor([5, 4, 2, 1]))
    return False
