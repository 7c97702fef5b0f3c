"""Runs the case, the scenario, the audit, the golden run and the adapter that the pages of docs/suite show."""

import os
import re
import subprocess
from pathlib import Path

ON_CPU = ["--gtest_filter=*/cpu", "--gtest_fail_if_no_test_selected"]


def test_the_case_is_verified():
    output = subprocess.check_output(["tools/tests/manual_case", *ON_CPU], text=True)
    assert re.search(r"(verified.*){3}(verified: The audit held.*){2}PASSED  ] 5 tests", output, re.DOTALL)


def test_the_adapter_runs_what_it_offers_and_accepts_one_failure():
    table = subprocess.run(["tools/tests/manual_loop", *ON_CPU], capture_output=True, text=True, check=False).stdout
    assert re.search(r"^  right +each_tensor_clipped_alone\.", table, re.MULTILINE)
    assert re.search(r"^  wrong +optimizer_state_missing_from_checkpoint\.", table, re.MULTILINE)
    assert re.search(r"^  not offered +window_summed_not_averaged\.in_fp32 needs kAccumulation$", table, re.MULTILINE)
    assert ", 1 accepted, " in table and "accepted because: Our models have no BatchNorm." in table


def test_the_golden_run_is_red_until_it_has_been_recorded(tmp_path):
    program = Path("tools/tests/manual_golden_run").absolute()
    (tmp_path / os.environ["GOLDEN_RUN_SOURCE"]).parent.mkdir(parents=True)
    assert subprocess.call([program, *ON_CPU], cwd=tmp_path) != 0
    assert subprocess.call([program, "--record"], cwd=tmp_path) == 0
    assert subprocess.call([program, *ON_CPU], cwd=tmp_path) == 0
