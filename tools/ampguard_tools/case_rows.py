"""Prints the text of docs/suite/case_list.md. Bazel runs it as //cases:list, with the cases' programs as arguments.

With --scenarios it prints the text of docs/suite/scenario_list.md instead.
"""

import os
import subprocess
import sys
from pathlib import Path

from .commands import exit_with, parser_for
from .rendering import render

# Every loop lists the same scenarios.
ANY_LOOP = Path("cases/loops/trainer")


def answer_of(program: Path, question: str) -> str:
    # Inside a test, the program would otherwise take that test's result file for its own.
    variables = {name: value for name, value in os.environ.items() if name not in ("XML_OUTPUT_FILE", "GTEST_OUTPUT")}
    # torch_test in tools/build/rules.bzl explains this variable.
    variables["UCX_MEM_EVENTS"] = "no"
    return subprocess.check_output([program, question], env=variables, encoding="utf-8").removesuffix("\n")


def page_for(programs: list[Path]) -> str:
    families: dict[str, list[str]] = {}
    for program in sorted(programs):
        # A loop is no case, and has an empty row.
        if row := answer_of(program, "--row"):
            families.setdefault(program.parent.name, []).append(row)
    golden_runs = len(families.get("golden", []))
    audits = len(families.get("audits", []))
    cases = sum(map(len, families.values())) - golden_runs - audits
    return render("case_list.md", families=families, cases=cases, audits=audits, golden_runs=golden_runs)


def scenario_page(loop: Path = ANY_LOOP) -> str:
    return render("scenario_list.md", scenarios=answer_of(loop, "--scenarios").strip("\n"))


def main(arguments: list[str]) -> None:
    parser = parser_for("//cases:list", __doc__)
    parser.add_argument("programs", metavar="PROGRAM", type=Path, nargs="*")
    parser.add_argument("--scenarios", action="store_true")
    options = parser.parse_args(arguments)
    sys.stdout.buffer.write((scenario_page() if options.scenarios else page_for(options.programs)).encode())


if __name__ == "__main__":
    exit_with(main)
