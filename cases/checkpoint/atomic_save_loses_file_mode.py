# /// witness
# python = "3.10"
# bad = ["safetensors==0.8.0"]
# helpers = ["numpy<2"]
# ///
"""save_file to a new path, and then over a file whose mode was changed."""

import os
import stat

import numpy
from safetensors.numpy import save_file
from witness import Run, check


def mode_after_a_save() -> int:
    save_file({"w": numpy.ones(1, numpy.float32)}, "weights")
    return stat.S_IMODE(os.stat("weights").st_mode)


@check("the_modes_are_those_of_a_plain_write")
def two_saves(run: Run) -> bool:
    os.umask(0o022)
    new = mode_after_a_save()
    os.chmod("weights", 0o640)
    replaced = mode_after_a_save()
    run.observe("mode of a new file", new)
    run.observe("mode of a replaced file", replaced)
    return (new, replaced) != (0o644, 0o640)
