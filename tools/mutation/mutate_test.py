"""Runs mutate.py on a small tree with a stand-in for Bazel."""

import contextlib
import io
import subprocess
import tempfile
import unittest
from pathlib import Path

import mutate

# Its one test fails unless lib/sum.cc adds, and a file with a "?" does not compile.
BAZEL = """#!/usr/bin/env bash
[[ $1 == test ]] || exit 0
if grep -q '?' lib/sum.cc; then echo "lib/sum.cc:1: error: what is this" >&2; exit 1; fi
if grep -q + lib/sum.cc; then result=PASSED; else result=FAILED; fi
echo '{"id": {"testSummary": {"label": "//lib:sum"}}, "testSummary": {"overallStatus": "'$result'"}}' >"${2#*=}"
[[ $result == PASSED ]] || exit 3
"""


def fault(name: str, old: str, new: str, file: str = "lib/sum.cc", tests: str = "'//lib:sum'") -> str:
    return f"[{name}]\nfile = '{file}'\nold = '{old}'\nnew = '{new}'\ncaught_by = [{tests}]\n"


class Mutating(unittest.TestCase):
    def check(self, faults: str, status: int, output: str, source: str = "a + b", *options: str) -> None:
        with tempfile.TemporaryDirectory() as folder:
            root = Path(folder)
            for name, text in {"tools/bazel": BAZEL, "lib/sum.cc": source, "faults.toml": faults}.items():
                (root / name).parent.mkdir(exist_ok=True)
                (root / name).write_text(text)
            (root / "tools/bazel").chmod(0o755)
            subprocess.run(["git", "init", "--quiet", root], check=True)
            printed = io.StringIO()
            with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
                actual = mutate.main(["--faults", str(root / "faults.toml"), *options], root)
            self.assertIn(output, " ".join(printed.getvalue().split()))
            self.assertEqual(actual, status)
            self.assertEqual((root / "lib/sum.cc").read_text(), source)

    def test_plants_one_fault_at_a_time(self) -> None:
        self.check(fault("minus", "+", "-") + fault("times", "+", "*"), 0, "minus //lib:sum caught times //lib:sum")

    def test_fails_on_a_survivor(self) -> None:
        self.check(fault("renamed", "a", "c"), 1, "survived renamed")

    def test_fails_if_a_named_test_misses(self) -> None:
        self.check(fault("minus", "+", "-", tests="'//lib:sum', '//cases:own'"), 1, "NOT //cases:own")

    def test_a_fault_that_needs_devices_must_pass_without_them(self) -> None:
        self.check(fault("minus", "+", "-") + "needs_devices = true", 1, "other back ends fail: //lib:sum")

    def test_checks_without_building(self) -> None:
        self.check(fault("broken", "+", "?"), 0, "1 of 1 faults apply", "a + b", "--check")
        self.check(fault("stale", "/", "-"), 2, "stale: it no longer applies", "a + b", "--check")

    def test_errors_are_no_catches(self) -> None:
        self.check(fault("stale", "/", "-"), 2, "error stale it no longer applies")
        self.check(fault("twice", " ", "-"), 2, "stands 2 times")
        self.check(fault("moved", "+", "-", file="lib/gone.cc"), 2, "there is no lib/gone.cc")
        self.check(fault("broken", "+", "?"), 2, "error broken it does not build: lib/sum.cc:1: error")
        self.check(fault("minus", "a", "c"), 2, "with no fault planted", source="a - b")

    def test_refuses_bad_faults(self) -> None:
        self.check(fault("outside", "+", "-", file="lib/../../sum.cc"), 2, "is not under lib/")
        self.check(fault("nothing", "+", "+"), 2, "must differ")
        self.check(fault("untested", "+", "-", tests=""), 2, "caught_by must list")
        self.check("[half", 2, "faults.toml")
        self.check("", 2, "has no faults")


if __name__ == "__main__":
    unittest.main()
