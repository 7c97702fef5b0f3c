"""Runs tools/witness on small scripts, with this Python in place of an upstream release."""

import contextlib
import io
import json
import os
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import witness_command
from witness_environment import Environment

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


def resolved(python: str, requirements: list[str]) -> Environment:
    return Environment(python, tuple(each if "==" in each else f"{each}==9" for each in requirements))


def prefix(environment: Environment) -> Path:
    os.environ["SUMS"] = environment.packages[0]
    return Path(sys.prefix)


class Witnessing(unittest.TestCase):
    def setUp(self) -> None:
        self.root = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.script = self.root / "cases/family/sum.py"
        self.script.parent.mkdir(parents=True)
        self.enterContext(mock.patch.dict(os.environ))
        self.enterContext(mock.patch.object(Environment, "resolved", resolved))
        self.enterContext(mock.patch.object(Environment, "prefix", prefix))

    def expect(self, status: int, output: str, *arguments: str) -> None:
        said = io.StringIO()
        with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
            try:
                actual = witness_command.main(list(arguments or ["family/sum"]), self.root)
            except SystemExit as end:
                actual = int(end.code or 0)
        self.assertIn(output, said.getvalue())
        self.assertEqual(actual, status)

    def recorded(self, check: str) -> list[dict]:
        return json.loads(self.script.with_suffix(".json").read_text())["bad"]["checks"][check]

    def test_writes_a_record_and_then_holds_the_release_to_it(self) -> None:
        self.script.write_text(HEADER + WRONG_SUM)
        self.expect(1, "no record", "--stale")
        self.expect(0, "record written: the symptom shows in sums 1, and not in sums 2")
        self.assertEqual(self.recorded("adds")[0]["observed"]["parts"]["values"], {"equal": 1, "odd": ["nan", 2]})
        self.expect(0, "", "--stale")
        os.environ["DRIFT"] = "1e-9"
        self.expect(0, "as recorded", "//cases:family/sum")
        os.environ["DRIFT"] = "1e-3"
        self.expect(1, "sums 1 differs from the record in adds", "cases/family/sum.py")
        self.assertEqual(self.recorded("adds")[0]["observed"]["total"]["values"], {"": 5})

    def test_an_edit_makes_the_record_stale_but_another_line_ending_does_not(self) -> None:
        self.script.write_text(HEADER + WRONG_SUM)
        self.expect(0, "record written")
        self.script.write_text(HEADER + WRONG_SUM, encoding="utf-8-sig", newline="\r\n")
        self.expect(0, "as recorded")
        self.script.write_text(HEADER + WRONG_SUM + "# changed\n")
        self.expect(1, "no record of the script as it is now", "--stale")

    def test_the_symptom_has_to_show_in_the_bad_release_alone(self) -> None:
        for shows, message in (("False", "sums 1 does not show"), ("True", "sums 2 still shows")):
            self.script.write_text(HEADER + f"check('adds')(lambda run: {shows})")
            self.expect(1, message)
            self.assertFalse(self.script.with_suffix(".json").exists())

    def test_only_the_named_error_is_a_symptom(self) -> None:
        self.script.write_text(HEADER + "check('divides', ranks=2, error='by zero')(lambda run: 1 / (MENDED or run.rank))")
        self.expect(0, "record written")
        self.assertEqual([rank["error"] for rank in self.recorded("divides")], ["by zero", ""])
        self.script.write_text(HEADER + "check('divides', error='by zero')(lambda run: misspelt)")
        self.expect(1, "NameError")
        self.script.write_text(HEADER + "check('divides')(lambda run: os._exit(0))")
        self.expect(1, "crashed")

    def test_says_what_the_newest_release_does(self) -> None:
        for text, message in (
            (WRONG_SUM, "gone from sums 9"),
            ("check('adds')(lambda run: True)", "still in sums 9"),
            ("import moved_away", "unknown: the script does not run on sums 9: ModuleNotFoundError"),
        ):
            self.script.write_text(HEADER + text)
            self.expect(0, message, "--latest")
        self.assertFalse(self.script.with_suffix(".json").exists())

    def test_names_what_is_wrong_with_a_header(self) -> None:
        for old, new, message in (
            ("/// witness", "", "needs a header"),
            ("bad =", "bda =", "'bda' is not one of"),
            ('"3.10"', "3.10", "has to be in quotes"),
            ("sums==1", "sums", "does not name one release"),
            ('"]', '"', "not TOML"),
        ):
            self.script.write_text(HEADER.replace(old, new, 1) + WRONG_SUM)
            self.expect(1, message)
        self.expect(2, "there is no witness cases/family/other.py", "family/other")


if __name__ == "__main__":
    unittest.main()
