"""Runs the case of docs/suite/new_case.md and the golden run of docs/suite/golden_runs.md."""

import os
import re
import subprocess
from pathlib import Path

ON_CPU = ["--gtest_filter=*/cpu", "--gtest_fail_if_no_test_selected"]


def test_the_case_is_verified():
    output = subprocess.check_output(["tools/tests/manual_case", *ON_CPU], text=True)
    assert re.search(r"verified.*verified.*PASSED  ] 2 tests", output, re.DOTALL)


def test_the_golden_run_is_red_until_it_has_been_recorded(tmp_path):
    program = Path("tools/tests/manual_golden_run").absolute()
    (tmp_path / os.environ["GOLDEN_RUN_SOURCE"]).parent.mkdir(parents=True)
    assert subprocess.call([program, *ON_CPU], cwd=tmp_path) != 0
    assert subprocess.call([program, "--record"], cwd=tmp_path) == 0
    assert subprocess.call([program, *ON_CPU], cwd=tmp_path) == 0
