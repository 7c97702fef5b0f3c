# /// witness
# python = "3.8"
# bad = ["torch==1.5.0"]
# helpers = ["numpy<2"]
# replaced = "DataParallel's copies between GPUs are copies on the CPU, its replicas run in turn, and is_cuda is true."
# ///
"""An embedding with max_norm under DataParallel."""

from importlib import import_module
from unittest.mock import patch

import torch
from cpu_data_parallel import CpuDataParallel
from witness import Run, check


@check("the_model_gets_the_renormed_rows", error="is a view and its base or another view of its base has been modified")
def one_pass(run: Run) -> bool:
    parallel = CpuDataParallel(torch.nn.Embedding.from_pretrained(torch.full((3, 4), 2.0), freeze=False, max_norm=1))
    # The symptom comes from upstream's own Broadcast, so that is put back. It asks whether its inputs are on a GPU.
    del import_module("torch.nn.parallel._functions").Broadcast.apply
    with patch.object(torch.Tensor, "is_cuda", True):
        run.observe("outputs", parallel(torch.arange(2)))
    return False
