"""Runs tools/witness on small scripts, with this Python in place of an upstream release."""

import json
import sys
from pathlib import Path

import pytest

from ..commands import installed, run
from . import command
from .environment import WORKER, Environment

HEADER = """# /// witness
# python = "3.10"
# bad = ["sums==1"]
# good = ["sums==2"]
# ///
import os
from witness import check
MENDED = os.environ["SUMS"] != "sums==1"
"""
WRONG_SUM = """
@check("adds")
def adds(run):
    total = 4 if MENDED else 5 + float(os.environ.get("DRIFT", 0))
    run.observe("total", total)
    run.observe("parts", {"equal": [1, 1], "odd": [float("nan"), 2]})
    return total != 4
"""


def resolved(python, requirements):
    return Environment(python, tuple(each if "==" in each else f"{each}==9" for each in requirements))


@pytest.fixture
def script(tmp_path):
    (tmp_path / "cases/family").mkdir(parents=True)
    return tmp_path / "cases/family/sum.py"


@pytest.fixture
def expect(tmp_path, monkeypatch, capsys):
    def prefix(environment):
        monkeypatch.setenv("SUMS", environment.packages[0])
        return Path(sys.prefix)

    def expect(status, output, *arguments):
        try:
            actual = command.main(list(arguments or ["family/sum"]), tmp_path)
        except SystemExit as end:
            actual = end.code
        assert output in "".join(capsys.readouterr())
        assert actual == status

    monkeypatch.setattr(Environment, "resolved", resolved)
    monkeypatch.setattr(Environment, "prefix", prefix)
    return expect


def recorded(script, check):
    return json.loads(script.with_suffix(".json").read_text())["bad"]["checks"][check]


def test_writes_a_record_and_then_holds_the_release_to_it(script, expect, monkeypatch):
    script.write_text(HEADER + WRONG_SUM)
    expect(1, "no record", "--stale")
    expect(0, "record written: the symptom shows in sums 1, and not in sums 2")
    assert recorded(script, "adds")[0]["observed"]["parts"]["values"] == {"equal": 1, "odd": ["nan", 2]}
    expect(0, "", "--stale")
    monkeypatch.setenv("DRIFT", "1e-9")
    expect(0, "as recorded", "//cases:family/sum")
    monkeypatch.setenv("DRIFT", "1e-3")
    expect(1, "sums 1 differs from the record in adds", "cases/family/sum.py")
    assert recorded(script, "adds")[0]["observed"]["total"]["values"] == {"": 5}


def test_an_edit_makes_the_record_stale_but_another_line_ending_does_not(script, expect):
    script.write_text(HEADER + WRONG_SUM)
    expect(0, "record written")
    script.write_text(HEADER + WRONG_SUM, encoding="utf-8-sig", newline="\r\n")
    expect(0, "as recorded")
    script.write_text(HEADER + WRONG_SUM + "# changed\n")
    expect(1, "no record of the script as it is now", "--stale")


def test_the_symptom_has_to_show_in_the_bad_release_alone(script, expect):
    for shows, message in (("False", "sums 1 does not show"), ("True", "sums 2 still shows")):
        script.write_text(HEADER + f"check('adds')(lambda run: {shows})")
        expect(1, message)
        assert not script.with_suffix(".json").exists()


def test_only_the_named_error_is_a_symptom(script, expect):
    script.write_text(HEADER + "check('divides', ranks=2, error='by zero')(lambda run: 1 / (MENDED or run.rank))")
    expect(0, "record written")
    assert [rank["error"] for rank in recorded(script, "divides")] == ["by zero", ""]
    script.write_text(HEADER + "check('divides', error='by zero')(lambda run: misspelt)")
    expect(1, "NameError")
    script.write_text(HEADER + "check('divides')(lambda run: os._exit(0))")
    expect(1, "crashed")


def test_says_what_the_newest_release_does(script, expect):
    for text, message in (
        (WRONG_SUM, "gone from sums 9"),
        ("check('adds')(lambda run: True)", "still in sums 9"),
        ("import moved_away", "unknown: the script does not run on sums 9: ModuleNotFoundError"),
    ):
        script.write_text(HEADER + text)
        expect(0, message, "--latest")
    assert not script.with_suffix(".json").exists()


def test_names_what_is_wrong_with_a_header(script, expect):
    for old, new, message in (
        ("/// witness", "", "needs a header"),
        ("bad =", "bda =", "'bda' is not one of"),
        ('"3.10"', "3.10", "has to be in quotes"),
        ("sums==1", "sums", "does not name one release"),
        ('"]', '"', "not TOML"),
    ):
        script.write_text(HEADER.replace(old, new, 1) + WRONG_SUM)
        expect(1, message)
    expect(2, "there is no witness cases/family/other.py", "family/other")


def test_the_worker_runs_on_the_oldest_python_of_any_witness(script, tmp_path):
    script.write_text(HEADER + WRONG_SUM)
    run(installed("python-3.8") / "bin/python", "-B", WORKER, script, tmp_path / "seen", variables={"SUMS": "sums==1"})
    assert json.loads((tmp_path / "seen").read_text())["adds"][0]["shows"]
