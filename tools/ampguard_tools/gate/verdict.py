"""The judgement of a tree, as judge.py fills it in and the reports show it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date, datetime
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from .baseline import EarlierVerdict
from .cells import Cell
from .git import Checkout
from .policy import Column, Policy, Quarantine
from .results import Results
from .tree import Tree

# A row maps the name of each column in which a subject was judged to its cell.
Row = dict[str, Cell]


@dataclass
class Occasion:
    """When, where and how the gate ran."""

    began: datetime
    ran_here: bool
    checkout: Checkout = field(default_factory=Checkout)
    project: Checkout = field(default_factory=Checkout)
    # The obstacle says why nothing could be run, if that is so.
    obstacle: str = ""
    seconds: float = 0

    @property
    def date(self) -> str:
        return f"{self.began:%F %T}"


@dataclass
class Blocker:
    """One reason not to release."""

    subject: str
    reason: str
    log: Path | None = None
    # Blockers of one subject are one cause if they share this text, apart from its numbers.
    shared_reason: str = ""
    # This is the name by which --accept takes the blocker, if it can be accepted.
    accepted_as: str = ""
    # Only a blocker that is a cell has the remaining fields.
    row: str = ""
    column: str = ""
    rerun: str = ""
    cell: Cell | None = None


@dataclass
class Cause:
    """Blockers that have the same explanation, as far as the gate can tell."""

    title: str
    detail: str
    blockers: list[Blocker] = field(default_factory=list)
    consequence: str = ""


class QuarantineState(StrEnum):
    EXCUSES = "excuses a failure"
    NOT_NEEDED = "not needed in this run"
    EXPIRED = "expired"
    ENDS_TOO_LATE = "ends too late"
    NAMES_NO_CHECK = "names no check"

    @property
    def in_force(self) -> bool:
        return self in (QuarantineState.EXCUSES, QuarantineState.NOT_NEEDED)


@dataclass
class Standing:
    """How an entry of the quarantine stands today."""

    state: QuarantineState
    # This is the day on which its check went into quarantine, as far back as the baselines tell.
    since: date
    is_renewed: bool


# Each kind of change has a key in verdict.json, and a heading in the reports.
CHANGES = {
    "newly_failing": "Newly failing",
    "fixed": "Fixed",
    "added": "Added",
    "moved": "Moved",
    "removed": "Removed",
    "removed_checks": "Removed checks",
    "withdrawn": "Withdrawn",
    "recorded_anew": "Recorded anew",
    "no_longer_required": "No longer required",
    "slower": "Slower",
    "not_compared": "Benchmarks with no result to compare",
    "recordings_not_compared": "Cases whose recordings could not be compared",
}


class Change(NamedTuple):
    """One way in which the cases, or what became of them, differ from the baseline's."""

    kind: str
    text: str
    # A change that blocks has the subject of its blocker, and the name by which --accept takes it.
    blocks_as: str = ""
    accepted_as: str = ""


class Difference(NamedTuple):
    """One way in which what was built and run differs from the baseline's."""

    text: str
    details: Sequence[str] = ()


@dataclass
class Verdict:
    tree: Tree
    policy: Policy
    results: Results
    occasion: Occasion
    baseline: EarlierVerdict | None
    cases: dict[str, Row] = field(default_factory=dict)
    loops: dict[str, Row] = field(default_factory=dict)
    tests: dict[str, Row] = field(default_factory=dict)
    # These are the required columns in which no test program was judged.
    cases_alone: list[str] = field(default_factory=list)
    quarantine: dict[Quarantine, Standing] = field(default_factory=dict)
    differences: list[Difference] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    blockers: list[Blocker] = field(default_factory=list)
    accepted: list[Blocker] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not self.blockers

    @property
    def rows(self) -> dict[str, Row]:
        return self.cases | self.loops | self.tests

    @property
    def columns(self) -> list[Column]:
        """These are the policy's columns, and any other in which something has failed."""
        used = {column for row in self.rows.values() for column in row}
        others = (column for column in self.policy.other_columns if column.name in used)
        return list(dict.fromkeys([*self.policy.columns, *others]))

    def changes_of(self, kind: str) -> list[str]:
        return [change.text for change in self.changes if change.kind == kind]

    def changes_by_heading(self) -> dict[str, list[str]]:
        return {heading: texts for kind, heading in CHANGES.items() if (texts := self.changes_of(kind))}


def blocks(row: Row) -> bool:
    return any(cell.blocks for cell in row.values())
