"""Runs tools/mutate on a small tree with a stand-in for Bazel."""

import sys

import pytest

from ..commands import run, status_of
from . import command

# Its one test fails unless lib/sum.cc adds, and a file with a "?" does not compile.
BAZEL = """import json, pathlib, sys
if sys.argv[1] == "test":
    source = pathlib.Path("lib/sum.cc").read_text()
    if "?" in source:
        sys.exit("lib/sum.cc:1: error: what is this")
    summary = {"overallStatus": "PASSED" if "+" in source else "FAILED"}
    event = {"id": {"testSummary": {"label": "//lib:sum"}}, "testSummary": summary}
    pathlib.Path(sys.argv[2].partition("=")[2]).write_text(json.dumps(event))
    sys.exit(0 if "+" in source else 3)
"""


def fault(name, old, new, file="lib/sum.cc", tests="'//lib:sum'"):
    return f"[{name}]\nfile = '{file}'\nold = '{old}'\nnew = '{new}'\ncaught_by = [{tests}]\n"


@pytest.fixture
def check(tmp_path, capsys):
    def check(faults, status, output, *options, source="a + b"):
        for name, text in {
            "tools/bazel": f"#!{sys.executable}\n{BAZEL}",
            "lib/sum.cc": source,
            "faults.toml": faults,
        }.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text, encoding="utf-8")
        (tmp_path / "tools/bazel").chmod(0o755)
        run("git", "init", "--quiet", tmp_path)
        actual = status_of(lambda: command.main(["--faults", str(tmp_path / "faults.toml"), *options], tmp_path))
        assert output in " ".join("".join(capsys.readouterr()).split())
        assert actual == status
        assert (tmp_path / "lib/sum.cc").read_text() == source

    return check


def test_plants_one_fault_at_a_time(check):
    check(fault("minus", "+", "-") + fault("times", "+", "*"), 0, "minus //lib:sum caught times //lib:sum")


def test_fails_on_a_survivor(check):
    check(fault("renamed", "a", "c"), 1, "survived renamed")


def test_fails_if_a_named_test_misses(check):
    check(fault("minus", "+", "-", tests="'//lib:sum', '//cases:own'"), 1, "NOT //cases:own")


def test_a_fault_that_needs_devices_must_pass_without_them(check):
    check(fault("minus", "+", "-") + "needs_devices = true", 1, "other back ends fail: //lib:sum")


def test_checks_without_building(check):
    check(fault("broken", "+", "?"), 0, "1 of 1 faults apply", "--check")
    check("\ufeff" + fault("broken", "+", "?").replace("\n", "\r\n"), 0, "1 of 1 faults apply", "--check")
    check(fault("stale", "/", "-"), 2, "stale: it no longer applies", "--check")


def test_errors_are_no_catches(check):
    check(fault("stale", "/", "-"), 2, "error stale it no longer applies")
    check(fault("twice", " ", "-"), 2, "stands 2 times")
    check(fault("moved", "+", "-", file="lib/gone.cc"), 2, "there is no lib/gone.cc")
    check(fault("broken", "+", "?"), 2, "error broken it does not build: lib/sum.cc:1: error")
    check(fault("minus", "a", "c"), 2, "with no fault planted", source="a - b")


def test_refuses_bad_faults(check):
    check(fault("outside", "+", "-", file="lib/../../sum.cc"), 2, "is not under lib/")
    check(fault("nothing", "+", "+"), 2, "must differ")
    check(fault("untested", "+", "-", tests=""), 2, "caught_by must list")
    check("[half", 2, "faults.toml")
    check("", 2, "has no faults")


def test_the_sources_of_a_case_include_its_further_checks(tmp_path):
    for name in ("case.cc", "case.on_ranks.cc", "case_two.cc"):
        (tmp_path / name).write_text(f"{name} ")
    assert command.sources_of(tmp_path, "case") == "case.cc case.on_ranks.cc "
