# /// witness
# python = "3.13"
# bad = ["torch==2.16.0"]
# helpers = ["numpy"]
# replaced = "DataParallel's copies between GPUs are copies on the CPU, and its replicas run in turn."
# ///
"""BatchNorm under DataParallel."""

import math

import torch
from cpu_data_parallel import CpuDataParallel
from scripted import column
from witness import Run, check


@check("all_replicas_count")
def two_replicas(run: Run) -> bool:
    norm = torch.nn.BatchNorm1d(1)
    CpuDataParallel(norm)(column([0, 2, 10, 12]))
    run.observe("running mean", norm.running_mean)
    run.observe("batches tracked", norm.num_batches_tracked)
    return not math.isclose(norm.running_mean.item(), 0.6, abs_tol=1e-6)
