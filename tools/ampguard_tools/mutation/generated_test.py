"""Plants generated faults in a small program, builds it with g++, and hunts for them."""

import pytest

from ..commands import ROOT, CannotRun, run
from . import generated
from .hunt import Hunt, Program

# It speaks just enough GoogleTest: a test that a negative filter can leave out, and one that a failure skips.
SOURCE = """#include <cstdio>
#include <cstring>
int unused(int a) { return a < 1; }
int larger(int a, int b) {
  int calls = 0;
  ++calls;
  if (a > b) b = a;
  return b;
}
int main(int, char** argv) {
  if (std::strstr(argv[2], ":Larger.Works") || std::strstr(argv[2], "=Larger.Later")) return 0;
  const int said = std::puts("[ RUN      ] Larger.Works");
  if (!(larger(3, 2) - EXPECTED)) return 0;
  return std::puts("[  FAILED  ] Larger.Works\\n[ RUN      ] Larger.Later\\n[  SKIPPED ] Larger.Later");
}
"""


def hunt_in(tree, expected):
    (tree / "larger.cc").write_text(SOURCE)
    sites = generated.find_sites(tree, ["larger.cc"])
    generated.plant(tree, sites)
    run("g++", "-w", f"-DEXPECTED={expected}", "larger.cc", "-o", "larger", folder=tree)
    hunt = Hunt(len(sites))
    hunt.through_all([Program(tree / "larger", tree)])
    outcomes = dict.fromkeys(hunt.reached, "survived") | hunt.caught_by
    return {site.text: outcomes.get(number, "unreached") for number, site in enumerate(sites)}


def test_every_listed_file_exists():
    assert [file for file in generated.FILES if not (ROOT / file).is_file()] == []


def test_tells_caught_faults_from_survivors(tmp_path):
    assert hunt_in(tmp_path, expected=3) == {
        "a < 1": "unreached",
        "++calls;": "survived",
        "a > b": "Larger.Works",
        "b = a;": "Larger.Works",
    }


def test_a_test_that_always_fails_catches_nothing(tmp_path):
    with pytest.raises(CannotRun, match="Larger.Works fails with no fault on"):
        hunt_in(tmp_path, expected=4)


def test_a_seed_decides_the_choice_and_widenings_come_first():
    sites = [generated.Site("a.cc", start, start + 1, 1, "statement dropped", "") for start in range(50)]
    sites.append(generated.Site("b.cc", 0, 1, 1, "widening removed", ""))
    assert generated.choose(sites, 5, seed=1) == generated.choose(sites, 5, seed=1)
    assert generated.choose(sites, 5, seed=1) != generated.choose(sites, 5, seed=2)
    assert generated.choose(sites, 1, seed=1) == sites[-1:]
