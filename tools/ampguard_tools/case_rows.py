"""Prints the text of docs/suite/case_list.md. Bazel runs it as //cases:list, with the cases' programs as arguments."""

import os
import subprocess
import sys
from pathlib import Path

from .commands import exit_with
from .rendering import render


def row_of(program: Path) -> str:
    # Inside a test, the program would otherwise take that test's result file for its own.
    variables = {name: value for name, value in os.environ.items() if name not in ("XML_OUTPUT_FILE", "GTEST_OUTPUT")}
    # torch_test in tools/build/rules.bzl explains this variable.
    variables["UCX_MEM_EVENTS"] = "no"
    return subprocess.check_output([program, "--row"], env=variables, encoding="utf-8").removesuffix("\n")


def page_for(programs: list[Path]) -> str:
    families: dict[str, list[str]] = {}
    for program in sorted(programs):
        families.setdefault(program.parent.name, []).append(row_of(program))
    golden_runs = len(families.get("golden", []))
    return render("case_list.md", families=families, cases=len(programs) - golden_runs, golden_runs=golden_runs)


def main(arguments: list[str]) -> None:
    sys.stdout.buffer.write(page_for([Path(argument) for argument in arguments]).encode())


if __name__ == "__main__":
    exit_with(main)
