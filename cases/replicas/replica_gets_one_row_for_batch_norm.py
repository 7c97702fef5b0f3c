# /// witness
# python = "3.13"
# bad = ["torch==2.16.0"]
# helpers = ["numpy"]
# replaced = "DataParallel's copies between GPUs are copies on the CPU, and its replicas run in turn."
# ///
"""BatchNorm under DataParallel, on a last batch of three rows."""

import torch
from cpu_data_parallel import CpuDataParallel
from scripted import column
from witness import Run, check


@check("a_batch_that_fits_one_device_passes", error="Expected more than 1 value per channel")
def three_rows(run: Run) -> bool:
    run.observe("outputs", CpuDataParallel(torch.nn.BatchNorm1d(1))(column([1, 2, 6])))
    return False
