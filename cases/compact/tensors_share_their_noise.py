# /// witness
# python = "3.13"
# bad = ["adv-optm==2.5.16"]
# helpers = ["torch==2.14.1", "numpy"]
# ///
"""AdamW_adv under ZeroRedundancyOptimizer, with a tensor for each rank. It shares the fault reported in llm.c."""

import torch
from adv_optm import AdamW_adv
from torch.distributed.optim import ZeroRedundancyOptimizer
from witness import Run, check


@check("each_element_has_its_own_noise", ranks=2)
def one_step(run: Run) -> bool:
    run.join()
    left, right = (torch.nn.Parameter(torch.ones(2**14, dtype=torch.bfloat16)) for _ in range(2))
    optimizer = ZeroRedundancyOptimizer([left, right], AdamW_adv, state_precision="bf16_sr")
    (left + right).float().sum().backward()
    optimizer.step()
    (own_state,) = optimizer.optim.state.values()
    parts = [torch.empty(2**14, dtype=torch.float64) for _ in range(2)]
    torch.distributed.all_gather(parts, own_state["exp_avg"].double())
    moments = torch.cat(parts)
    by_shift = torch.fft.irfft(torch.fft.rfft(moments - moments.mean()).abs().square())
    run.observe("mean moment", moments.mean())
    run.observe("largest correlation", by_shift[1:].abs().max() / by_shift[0])
    return torch.equal(*parts) and len(moments.unique()) > 1
