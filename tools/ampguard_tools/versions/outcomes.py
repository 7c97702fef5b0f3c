"""Reads what became of each case in one `bazel test`, from its build events and the XML files that they name.

Only the fields that all formats of a record share are read, because an old commit writes an old format.
"""

import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes, urlsplit

from ..backend_summary import record_of, tests_in
from ..commands import CannotRun
from .releases import Release

GREEN = ("verified", "fixed upstream", "right", "accepted", "not offered", "does not apply")
OPEN = "open"
NOT_RUN = "not run"
# No record has one of these statuses. They belong to a whole case, and their outcomes name no check.
NOT_BUILT = "not built"
CRASHED = "crashed"
TIMED_OUT = "timed out"
NO_RESULT = "no result"
# The machine can cause these as well as the code, so they are never kept for a later run.
UNFINISHED = (NOT_BUILT, CRASHED, TIMED_OUT, NO_RESULT, NOT_RUN)
# Bazel has the compiler colour its messages, even with --color=no.
COLOUR = "\x1b\\[[0-9;]*[mK]"


class Outcome(NamedTuple):
    case: str
    check: str
    backend: str
    status: str
    reason: str

    @property
    def is_red(self) -> bool:
        """An open check does what its case says, as it does for Bazel. A status that is unknown here is red."""
        return self.status not in (*GREEN, OPEN)


def _path_of(file: dict[str, str]) -> Path:
    return Path(os.fsdecode(unquote_to_bytes(urlsplit(file.get("uri", "")).path)))


def _first_error(events: list[dict[str, Any]], case: str) -> str:
    """Returns the first error of a failed command, and prefers the case's own commands to those of the library."""
    failed = [event["action"] for event in events if "action" in event and not event["action"].get("success")]
    for action in sorted(failed, key=lambda action: action.get("label", "").removesuffix(".main") != f"//cases:{case}"):
        if (printed := _path_of(action.get("stderr", {}))).is_file():
            lines = re.sub(COLOUR, "", printed.read_text("utf-8", "replace")).splitlines()
            if error := next((line for line in lines if "error" in line or "undefined" in line), ""):
                return error
    return next(filter(None, (event.get("aborted", {}).get("description") for event in events)), "See Bazel's output.")


def _of_one_run(case: str, result: dict[str, Any], cuda: bool, release: Release | None) -> list[Outcome]:
    outcomes = []
    files = [_path_of(file) for file in result.get("testActionOutput", []) if file["name"] == "test.xml"]
    for test in (test for file in files for test in tests_in(file)):
        if not (record := record_of(test)) or (record["backend"] == "cuda") != cuda:
            continue
        if release and (found := record["environment"]["libtorch"]) != str(release):
            raise CannotRun(f"{case} ran on LibTorch {found}, and not on {release}; does a bazelrc set LIBTORCH_ROOT?")
        outcome = Outcome(*(record[field] for field in Outcome._fields))
        if outcome.case != case:
            raise CannotRun(f"the results of {case} hold a record of {outcome.case}")
        # An assertion outside the harness fails the test and leaves the record as it is.
        if (failure := test.find("failure")) is not None and not outcome.is_red:
            outcome = outcome._replace(status="regressed", reason=failure.get("message", ""))
        outcomes.append(outcome)
    backend = "cuda" if cuda else ""
    if result.get("status") == "TIMEOUT":
        outcomes.append(Outcome(case, "", backend, TIMED_OUT, "It ran past its time limit."))
    elif result.get("status") != "PASSED" and not any(outcome.is_red for outcome in outcomes):
        outcomes.append(Outcome(case, "", backend, CRASHED, "It ended badly, and no check says why."))
    return outcomes or [Outcome(case, "", backend, NO_RESULT, "It passed without writing a record.")]


def read_outcomes(events_file: Path, cases: list[str], cuda: bool, release: Release | None) -> dict[str, list[Outcome]]:
    """Only the files that this run's events name count, because the output base also holds those of earlier runs."""
    events = [json.loads(line) for line in events_file.read_bytes().splitlines()]
    outcomes: dict[str, list[Outcome]] = {case: [] for case in cases}
    for event in (event for event in events if "testResult" in event):
        case = event["id"]["testResult"]["label"].partition(":")[2]
        outcomes[case] += _of_one_run(case, event["testResult"], cuda, release)
    return {
        case: found or [Outcome(case, "", "cuda" if cuda else "", NOT_BUILT, _first_error(events, case))]
        for case, found in outcomes.items()
    }
