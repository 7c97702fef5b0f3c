"""Makes up faults in the step, the scaler and the Trainer, and plants them all at once, each behind a switch.

One build then serves every fault: the environment variable AMPGUARD_FAULTS says which are on.
"""

import json
import random
import subprocess
from dataclasses import dataclass
from pathlib import Path

from ..commands import installed

RULES = Path(__file__).parent / "sites.yml"
FILES = [
    "kernels/decision.h",
    "lib/optim/internal/transaction.cc",
    "lib/optim/internal/device_decision.cc",
    "lib/optim/internal/loss_scale.cc",
    "lib/optim/internal/gradient_state.cc",
    "lib/optim/internal/unscaler.cc",
    "lib/optim/internal/unspent_gradients.cc",
    "lib/optim/internal/fused_optimizer.cc",
    "lib/optim/internal/parameter_state.cc",
    "lib/optim/internal/stock_adapter.cc",
    "lib/optim/internal/stock_state_dict.cc",
    "lib/amp/grad_scaler.cc",
    "lib/amp/internal/scaled_backward.cc",
    "lib/amp/internal/unscaling_pass.cc",
    "lib/train/trainer.cc",
    "lib/train/internal/micro_batch.cc",
    "lib/train/internal/batch_loop.cc",
    "lib/train/internal/epoch_loop.cc",
    "lib/train/internal/gradient_accumulator.cc",
    "lib/optim/internal/gradient_sums.cc",
]

# These texts go before and after a site, and ON stands for its switch.
WRAPPINGS = {
    "comparison flipped": ("(ON != static_cast<bool>(", "))"),
    "statement dropped": ("{ if (!ON) ", " }"),
    "widening removed": ("[](const at::Tensor& as_given) { return ON ? as_given : ", "(as_given); }"),
}

# A fault that is on notes the first time that it is reached, in the file AMPGUARD_REACHED.
SWITCH = """#pragma clang diagnostic ignored "-Weverything"
#ifndef AMPGUARD_FAULT_SWITCH
#define AMPGUARD_FAULT_SWITCH
#include <fcntl.h>
#include <unistd.h>
#include <cstdlib>
#include <cstring>
#include <string>
template <int kNumber> bool ampguard_fault() {
  static const bool on = [] {
    const std::string word = " " + std::to_string(kNumber) + " ";
    const char* faults = std::getenv("AMPGUARD_FAULTS");
    if (faults == nullptr || std::strstr(faults, word.c_str()) == nullptr) return false;
    const int file = ::open(std::getenv("AMPGUARD_REACHED"), O_WRONLY | O_APPEND);
    ::write(file, word.data(), word.size());
    ::close(file);
    return true;
  }();
  return on;
}
#endif
#line 1
"""


@dataclass(frozen=True, order=True)
class Site:
    file: str
    start: int  # The start and the end are offsets in bytes.
    end: int
    line: int
    kind: str
    text: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.kind}: {' '.join(self.text.split())[:100]}"


def find_sites(tree: Path, files: list[str]) -> list[Site]:
    sites = []
    for file in files:
        # The source goes to standard input, because a file named *.h would be read as C.
        command = [str(installed("ast-grep") / "bin/ast-grep"), "scan", "--rule", str(RULES), "--json", "--stdin"]
        for match in json.loads(subprocess.check_output(command, input=(tree / file).read_bytes())):
            span, line = match["range"]["byteOffset"], match["range"]["start"]["line"] + 1
            sites.append(Site(file, span["start"], span["end"], line, match["ruleId"], match["text"]))
    return sorted(sites)


def choose(sites: list[Site], count: int, seed: int) -> list[Site]:
    """Takes the few widenings first, and then any."""
    shuffled = random.Random(seed).sample(sites, len(sites))
    return sorted(sorted(shuffled, key=lambda site: site.kind != "widening removed")[:count])


def plant(tree: Path, sites: list[Site]) -> None:
    """A fault's number is its index in `sites`."""
    for file in {site.file for site in sites}:
        insertions = []
        for number, site in enumerate(sites):
            if site.file == file:
                before, after = WRAPPINGS[site.kind]
                size = site.end - site.start
                # Where sites nest and share an end, the outer one opens first and closes last.
                insertions.append((site.start, 1, -size, before.replace("ON", f"(::ampguard_fault<{number}>())")))
                insertions.append((site.end, 0, size, after))
        source = (tree / file).read_bytes()
        for offset, _, _, text in sorted(insertions, reverse=True):
            source = source[:offset] + text.encode() + source[offset:]
        (tree / file).write_bytes(SWITCH.encode() + source)
