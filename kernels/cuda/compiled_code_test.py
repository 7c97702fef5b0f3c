"""Reads the machine code that nvcc made, for each architecture. It needs no GPU."""

import os
import re
import subprocess
from collections import defaultdict

import pytest

# These are the least numbers of 128-bit loads and stores. A pack is two accesses of an fp32 array and one of a narrow one.
WIDE_ACCESSES = {
    # The measure kernel reads a gradient of either kind.
    "measure": (3, 0),
    # The commit kernel also reads and writes the masters, three moments, the average and the narrow weights.
    # Compact state adds one access each for the low bits and the moments, and Muon's direction adds a load.
    "commit": (3 + 11 + 4 + 1, 11 + 4),
    # The direct kernel reads a gradient and a momentum of either kind, and writes the direction.
    "direct": (3 + 3, 1),
    # The unscale kernel reads a gradient of either kind and the sum so far, and writes that sum.
    "unscale": (3 + 2, 2),
    # The apply kernel reads bytes, an fp32 or a narrow array, and the sum so far.
    "apply": (1 + 3 + 2, 0),
    "decide": (0, 0),
    "reduce": (0, 0),
}


def dump(option):
    """Returns cuobjdump's text for each kernel and architecture."""
    texts, kernel = defaultdict(str), None
    for line in subprocess.check_output([os.environ["CUOBJDUMP"], option, os.environ["OBJECT"]], text=True).splitlines(True):
        if line.startswith("arch = "):
            architecture = line.split()[2]
        if "Function" in line and (name := re.search(f"({'|'.join(WIDE_ACCESSES)})_kernel", line)):
            kernel = (name[1], architecture)
        if kernel:
            texts[kernel] += line
    return texts


RESOURCES, CODE = dump("--dump-resource-usage"), dump("--dump-sass")


def test_every_kernel_has_machine_code():
    assert {name for name, _ in RESOURCES} == set(WIDE_ACCESSES)
    assert RESOURCES.keys() == CODE.keys()


@pytest.mark.parametrize("kernel", CODE, ids="-".join)
def test_no_register_spills_to_the_stack_or_to_local_memory(kernel):
    assert set(re.findall(r"\b(?:STACK|LOCAL):\d+", RESOURCES[kernel])) == {"STACK:0", "LOCAL:0"}
    assert re.findall(r" (?:LDL|STL)[. ]", CODE[kernel]) == []


@pytest.mark.parametrize("kernel", CODE, ids="-".join)
def test_arrays_are_read_and_written_128_bits_at_a_time(kernel):
    loads, stores = (len(re.findall(rf" {operation}G?\.E\.128", CODE[kernel])) for operation in ("LD", "ST"))
    least_loads, least_stores = WIDE_ACCESSES[kernel[0]]
    assert loads >= least_loads and stores >= least_stores
