# /// witness
# python = "3.13"
# bad = ["torch-optimi==0.3.3"]
# helpers = ["torch==2.14.1", "numpy", "packaging"]
# ///
"""optimi's SGD with Kahan summation. It is built before the cast, so that it has seen the fp32 weights."""

import optimi
import torch
from scripted import Scripted
from witness import Run, check


@check("training_goes_on_from_the_fp32_weights")
def one_step(run: Run) -> bool:
    model = Scripted([1.003, -1.006])
    in_fp32 = model.w.detach() + 2**-9
    optimizer = optimi.SGD(model.parameters(), lr=2**-9, kahan_sum=True)
    optimi.to_low_precision(model, torch.bfloat16)
    model([-1, -1]).backward()
    optimizer.step()
    compensated = model.w.float() + optimizer.state[model.w]["kahan_comp"]
    run.observe("weights", model.w)
    run.observe("with their low bits", compensated)
    # A bf16 compensation could have brought the weights to within 2^-16.
    return not torch.allclose(compensated, in_fp32, rtol=0, atol=2**-16)
