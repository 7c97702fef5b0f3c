"""What tools/new_case writes compiles, and is red."""

import os
import subprocess
from pathlib import Path


def fresh_case(*arguments, **variables):
    command = ["tools/tests/fresh_case", *arguments]
    return subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True, check=False)


def test_it_fails_and_names_its_report():
    done = fresh_case("--gtest_filter=*/cpu")
    assert done.returncode != 0
    assert "FAILED  ] family/fresh_case.what_should_hold/cpu" in done.stdout
    assert "on rank 1: the fixed arm is not written yet" in done.stdout
    assert f"report: {Path('tools/tests/awkward_url.txt').read_text().strip()}" in done.stdout


def test_its_row_links_to_its_source():
    assert "(../../cases/family/fresh_case.cc)" in fresh_case("--row").stdout


def test_only_the_first_shard_fails_for_having_no_test():
    """A later shard cannot tell a filter that matches nothing from one that matches too little to share."""

    def status_in(shard, tests):
        options = ["--gtest_fail_if_no_test_selected", f"--gtest_filter={tests}"]
        return fresh_case(*options, GTEST_TOTAL_SHARDS="2", GTEST_SHARD_INDEX=shard).returncode

    assert status_in("1", "*/cpu") == 0
    assert status_in("0", "misspelt") != 0
