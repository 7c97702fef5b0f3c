# /// witness
# python = "3.13"
# bad = ["torch==2.16.0"]
# helpers = ["numpy"]
# replaced = "DataParallel's copies between GPUs are copies on the CPU, and its replicas run in turn."
# ///
"""A batch-first LSTM with an initial state, under DataParallel."""

import torch
from cpu_data_parallel import CpuDataParallel
from witness import Run, check


@check("each_input_has_its_own_batch_axis", error="Expected hidden[0] size")
def two_replicas(run: Run) -> bool:
    lstm = torch.nn.LSTM(2, 3, num_layers=2, batch_first=True)
    CpuDataParallel(lstm)(torch.randn(4, 5, 2), (torch.randn(2, 4, 3), torch.randn(2, 4, 3)))
    return False
