# /// witness
# python = "3.10"
# bad = ["torch==2.4.0"]
# good = ["torch==2.5.0"]
# helpers = ["numpy<2"]
# ///
"""A product on one of autograd's threads. With no GPU, autograd turns to one when backward passes nest deeply."""

import threading
from collections.abc import Callable

import torch
from scripted import column, scalar_layer
from witness import Run, check


def on_autograds_thread(work: Callable[[], None]) -> None:
    caller = threading.get_ident()

    @torch.enable_grad()
    def descend(_: torch.Tensor | None = None) -> None:
        if threading.get_ident() != caller:
            work()
            return
        leaf = torch.zeros(1, requires_grad=True)
        leaf.register_hook(descend)
        leaf.sum().backward()

    descend()


@check("as_before_2_5")
def backward_inside_autocast(run: Run) -> bool:
    products = []
    with torch.autocast("cpu", torch.float16):
        on_autograds_thread(lambda: products.append(scalar_layer(1)(column([1 + 2**-10]))))
    run.observe("has the chosen type", products[0].dtype == torch.float16)
    run.observe("has the default type", products[0].dtype == torch.bfloat16)
    return products[0].dtype != torch.float16
