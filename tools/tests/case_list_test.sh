#!/usr/bin/env bash
# Keeps docs/case_list.md current.
set -euo pipefail
export LC_ALL=C
cases/list cases/*/* | diff docs/case_list.md - || { echo "docs/case_list.md is out of date; run tools/case_list" && exit 1; }
