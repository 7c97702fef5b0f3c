# /// witness
# python = "3.13"
# bad = ["torch==2.16.0"]
# helpers = ["numpy"]
# replaced = "DataParallel's copies between GPUs are copies on the CPU, and its replicas run in turn."
# ///
"""A hook that assigns a buffer under DataParallel.

PyTorch's own spectral norm has written its vector in place since 1.0, and 0.4.1 needs an older Python than a witness can
have. So the hook is the user's here. DataParallel, which loses what it assigns, is upstream's.
"""

import torch
from cpu_data_parallel import CpuDataParallel
from witness import Run, check


def iterate(layer: torch.nn.Linear, _inputs: object) -> None:
    product = layer.weight.detach().mv(layer.u)
    layer.u = product / product.norm()


@check("each_pass_goes_on_from_the_last")
def twelve_passes(run: Run) -> bool:
    layer = torch.nn.Linear(2, 2, bias=False)
    layer.weight.detach().copy_(torch.tensor([4.0, 1.0]).diag())
    layer.register_buffer("u", torch.tensor([0.6, 0.8]))
    layer.register_forward_pre_hook(iterate)
    parallel = CpuDataParallel(layer)
    for _ in range(12):
        parallel(torch.ones(2, 2))
    run.observe("vector", layer.u)
    return not torch.allclose(layer.u, torch.tensor([1.0, 0.0]), atol=1e-5)
