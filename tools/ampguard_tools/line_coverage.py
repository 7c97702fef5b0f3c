"""Runs the cases and tests with clang's coverage, and prints each line of lib/ and kernels/ that none of them executed."""

import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

from .commands import BAZEL, ROOT, CannotRun, exit_with, installed, output_of, parser_for, run, scratch_folder

TESTED = ("cases", "kernels", "lib", "simulator")
# The weak functions of without_cuda.cc would take the counters of the real ones that have their names.
MEASURED = "^//(lib|kernels),simulator/cuda/cuda_backend,-_test,-testing,-examples,-without_cuda"


def run_tests(scratch: Path) -> None:
    options = [
        f"--symlink_prefix={scratch}/",
        f"--per_file_copt={MEASURED}@-fprofile-instr-generate,-fcoverage-mapping,-fprofile-continuous",
        "--linkopt=-fprofile-instr-generate",
        "--strip=never",
        # With %c the counters live in a mapped file, so that they also count in a rank that is killed.
        f"--test_env=LLVM_PROFILE_FILE={scratch}/%c%m.profraw",
        f"--sandbox_writable_path={scratch}",
    ]
    subprocess.run([BAZEL, "test", *(f"//{each}/..." for each in TESTED), *options], cwd=ROOT, stdout=sys.stderr, check=True)


def programs_in(folder: Path) -> list[Path]:
    """Finds Bazel's compiled programs, each of which has a folder of runfiles beside it. Examples are left out."""
    programs = []
    for child in sorted(folder.iterdir()):
        if child.suffix == ".runfiles":
            programs += [child.with_suffix("")] if child.stem != "list" else []
        elif child.is_dir() and child.name != "examples":
            programs += programs_in(child)
    return programs


def runs_by_line(lcov: str) -> Counter[tuple[str, int]]:
    runs: Counter[tuple[str, int]] = Counter()
    file = ""
    for kind, _, value in (line.partition(":") for line in lcov.splitlines()):
        if kind == "SF":
            file = re.sub(r".*_virtual_includes/[^/]*/ampguard", "lib", value.removeprefix("/proc/self/cwd/"))
        elif kind == "DA" and re.match("(lib|kernels)/", file) and not re.search("testing/|emulator/", file):
            line, count = value.split(",")[:2]
            runs[file, int(line)] += int(count)
    return runs


def report_of(lcov: str) -> list[str]:
    runs = runs_by_line(lcov)
    missed = [f"{file}:{line}" for (file, line), count in sorted(runs.items()) if count == 0]
    return [*missed, f"{len(missed)} of {len(runs)} lines were not executed"]


def main(arguments: list[str]) -> None:
    parser_for("tools/coverage", __doc__).parse_args(arguments)
    if os.environ.get("CC"):
        raise CannotRun("tools/coverage needs the pinned clang; unset CC")
    llvm = installed("coverage") / "bin"
    with scratch_folder() as scratch:
        run_tests(scratch)
        profile = scratch / "all.profdata"
        run(llvm / "llvm-profdata", "merge", "--sparse", "--output", profile, *scratch.glob("*.profraw"))
        objects = [f"--object={program}" for each in TESTED for program in programs_in(scratch / "bin" / each)]
        lcov = output_of(llvm / "llvm-cov", "export", "--format=lcov", "--instr-profile", profile, *objects)
    print(*report_of(lcov), sep="\n")


if __name__ == "__main__":
    exit_with(main)
