#!/usr/bin/env bash
# Usage: manual_cases_test.sh GOLDEN_RUN.cc
# The case of docs/suite/new_case.md is verified. The run of docs/suite/golden_runs.md is red until it has been recorded.
set -euo pipefail
# These are not among the suite's cases, and must stay out of its results and its count by back end.
unset BAZEL_TEST XML_OUTPUT_FILE TEST_PREMATURE_EXIT_FILE
on_cpu=(--gtest_filter='*/cpu' --gtest_fail_if_no_test_selected)
golden_run=$PWD/tools/tests/manual_golden_run
set -x

output=$(tools/tests/manual_case "${on_cpu[@]}")
[[ $output == *verified*verified*"PASSED  ] 2 tests"* ]]

cd "$TEST_TMPDIR"
mkdir -p "$(dirname "$1")"
if "$golden_run" "${on_cpu[@]}"; then exit 1; fi
"$golden_run" --record
"$golden_run" "${on_cpu[@]}"
