#!/usr/bin/env bash
# Keeps docs/suite/case_list.md current, and each case honest about its evidence.
set -euo pipefail
export LC_ALL=C
shopt -s extglob
cases/list cases/*/!(*.*) | diff docs/suite/case_list.md - || { echo "docs/suite/case_list.md is out of date; run tools/case_list" && exit 1; }
if grep -E '[|;] modelled( \||;)' docs/suite/case_list.md; then
  echo "these have a modelled check with no witness; write one, or say why not in check.no_witness" && exit 1
fi
