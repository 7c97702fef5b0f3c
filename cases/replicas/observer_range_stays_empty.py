# /// witness
# python = "3.8"
# bad = ["torch==1.5.0"]
# good = ["torch==1.6.0"]
# helpers = ["numpy<2"]
# replaced = "DataParallel's copies between GPUs are copies on the CPU, and its replicas run in turn."
# ///
"""MinMaxObserver under DataParallel.

The largest row is the first replica's, because that is the only one whose range upstream's mend keeps.
"""

from cpu_data_parallel import CpuDataParallel
from scripted import column
from torch.quantization import MinMaxObserver
from witness import Run, check


@check("the_model_learns_the_range")
def one_pass(run: Run) -> bool:
    observer = MinMaxObserver()
    CpuDataParallel(observer)(column([10, 2]))
    run.observe("elements of the maximum", observer.max_val.numel())
    return observer.max_val.flatten().tolist() != [10]
