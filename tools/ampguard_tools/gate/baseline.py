"""Reads an earlier verdict.json. Users keep these files, so every later release has to read them."""

from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import PurePosixPath
from typing import Any

from msgspec import Struct

from .files import parse_json, require
from .git import UNKNOWN, WITH_CHANGES, files_at
from .policy import Column
from .records import convert
from .results import Benchmarks
from .setups import FACTS
from .sources import Hashes, Sources
from .status import Status
from .tree import Kind, Tree

VERDICT_FORMAT = 1


class _StoredScenario(Struct):
    status: str


class _StoredCell(Struct):
    status: str
    check: str = ""
    open_checks: list[str] | None = None
    scenarios: dict[str, _StoredScenario] = {}


class _StoredColumn(Struct):
    backend: str
    gpu: str = ""
    libtorch: str = ""


class _StoredQuarantine(Struct):
    case: str
    check: str
    since: date | None = None


class _StoredProject(Struct):
    commit: str = UNKNOWN
    files: Hashes | None = None


class _StoredChanges(Struct):
    removed: list[str] = []


class _StoredVerdict(Struct):
    required: list[str]
    cases: dict[str, dict[str, _StoredCell]]
    benchmarks: Benchmarks
    date: str = ""
    verdict: str = ""
    repeat: int = 1
    commit: str = UNKNOWN
    files: Hashes | None = None
    project: _StoredProject | None = None
    environments: list[dict[str, str | list[str]]] = []
    quarantine: list[_StoredQuarantine] = []
    tests: dict[str, dict[str, _StoredCell]] = {}
    test_names: dict[str, list[str]] = {}
    idle_checks: dict[str, dict[str, list[str]]] | None = None
    loops: dict[str, dict[str, _StoredCell]] = {}
    fleet: dict[str, _StoredColumn] = {}
    checks: dict[str, list[str]] = {}
    changes: _StoredChanges | None = None


@dataclass
class EarlierCell:
    backend: str
    status: Status
    # Each of these is None if the verdict does not say which checks were open, or were not tried.
    open_checks: list[str] | None
    idle_checks: list[str] | None
    scenarios: dict[str, Status]


@dataclass
class EarlierSubject:
    noun: str = "case"
    # The cells are those of the columns that were required.
    cells: dict[str, EarlierCell] = field(default_factory=dict)
    checks: set[str] = field(default_factory=set)
    # Where this is false, `checks` has only those that the cells name.
    lists_its_checks: bool = False
    quarantined_since: dict[str, date] = field(default_factory=dict)

    @property
    def is_test(self) -> bool:
        return self.noun == "test program"

    def cell_for(self, column: Column) -> EarlierCell | None:
        """Returns the cell of the same name, or else the best one on the same back end."""
        cells = {name: cell for name, cell in self.cells.items() if cell.backend == column.backend}
        return cells.get(column.name) or min(cells.values(), key=lambda cell: cell.status, default=None)


@dataclass
class EarlierSources:
    commit: str = UNKNOWN
    files: Hashes | None = None
    # The files are not exact if they are those of a commit that the verdict's tree had departed from.
    is_exact: bool = False

    def completed_from_git(self, sources: Sources | None) -> "EarlierSources":
        if self.files is not None or not sources:
            return self
        files = files_at(sources, self.commit)
        return EarlierSources(self.commit, files, files is not None and not self.commit.endswith(WITH_CHANGES))


@dataclass
class EarlierVerdict:
    date: str
    repeat: int
    ours: EarlierSources
    project: EarlierSources
    columns: list[Column]
    # Each setup has the facts that the verdict recorded, and the back ends that ran with them.
    setups: list[tuple[dict[str, str], list[str]]]
    subjects: dict[str, EarlierSubject]
    benchmarks: Benchmarks
    json: Any
    # Each move maps a subject's name in the file to the name under which `subjects` has it.
    moves: dict[str, str] = field(default_factory=dict)

    def following_moves(self, tree: Tree) -> "EarlierVerdict":
        """Renames each subject that has moved: its file name has left one folder, and has appeared in exactly one other."""
        then = {(name, subject.is_test) for name, subject in self.subjects.items()}
        now = {(name, kind == Kind.TEST) for name, kind in tree.subjects.items()}
        gone, new = _by_file_name(then - now), _by_file_name(now - then)
        moves = {names[0]: new[file][0] for file, names in gone.items() if len(names) == len(new.get(file, [])) == 1}
        return replace(self, moves=moves, subjects={moves.get(name, name): each for name, each in self.subjects.items()})

    def completed_from_git(self, tree: Tree) -> "EarlierVerdict":
        """An older verdict lists no files, but it names its commit."""
        return replace(self, ours=self.ours.completed_from_git(tree.ours), project=self.project.completed_from_git(tree.own))


def _by_file_name(subjects: set[tuple[str, bool]]) -> dict[tuple[str, bool], list[str]]:
    names: dict[tuple[str, bool], list[str]] = {}
    for name, is_test in sorted(subjects):
        names.setdefault((PurePosixPath(name).name, is_test), []).append(name)
    return names


def _earlier_subject(name: str, noun: str, row: dict[str, _StoredCell], stored: _StoredVerdict) -> EarlierSubject:
    listed = stored.checks.get(name, stored.test_names.get(name))
    subject = EarlierSubject(noun, checks=set(listed or []), lists_its_checks=listed is not None)
    for column in sorted(stored.required):
        require(column in row or subject.is_test, f"{name} has no status on {column}")
        if cell := row.get(column):
            backend = stored.fleet[column].backend if column in stored.fleet else column
            idle = None if stored.idle_checks is None else stored.idle_checks.get(name, {}).get(column, [])
            scenarios = {scenario: Status.named(each.status) for scenario, each in cell.scenarios.items()}
            subject.cells[column] = EarlierCell(backend, Status.named(cell.status), cell.open_checks, idle, scenarios)
            subject.checks |= {cell.check, *scenarios} - {""}
    for entry in (entry for entry in stored.quarantine if entry.case == name and (entry.since or stored.date)):
        since = entry.since or date.fromisoformat(stored.date[:10])
        subject.quarantined_since[entry.check] = min(since, subject.quarantined_since.get(entry.check, since))
    return subject


def _earlier_verdict(json: Any, stored: _StoredVerdict) -> EarlierVerdict:
    tests = {name: stored.tests.get(name, {}) for name in stored.tests | stored.test_names}
    kinds = {"case": stored.cases, "loop": stored.loops, "test program": tests}
    columns = {name: stored.fleet.get(name, _StoredColumn(name)) for name in stored.required}
    project = stored.project or _StoredProject()
    return EarlierVerdict(
        date=stored.date,
        repeat=stored.repeat,
        ours=EarlierSources(stored.commit, stored.files, stored.files is not None),
        project=EarlierSources(project.commit, project.files, project.files is not None),
        columns=[Column(name, each.backend, each.gpu, each.libtorch) for name, each in columns.items()],
        setups=[
            ({key: str(each[key]) for key in FACTS if key in each}, list(each.get("backends", [])))
            for each in stored.environments
        ],
        subjects={
            name: _earlier_subject(name, noun, row, stored) for noun, rows in kinds.items() for name, row in rows.items()
        },
        benchmarks=stored.benchmarks,
        json=json,
    )


def parse_verdict(text: str) -> EarlierVerdict:
    json = parse_json(text)
    return _earlier_verdict(json, convert(json, VERDICT_FORMAT, _StoredVerdict))


def parse_baseline(text: str) -> EarlierVerdict:
    """A verdict that blocked hands on the baseline that it was compared with, so that a second try blocks too."""
    json = parse_json(text)
    while isinstance(json, dict) and "baseline" in json:
        convert(json, VERDICT_FORMAT, _StoredVerdict)
        json = json["baseline"]
    stored = convert(json, VERDICT_FORMAT, _StoredVerdict)
    baseline = _earlier_verdict(json, stored)
    # A stored verdict that blocked and has no `baseline` still names the cases that it missed.
    for name in stored.changes.removed if stored.changes and stored.verdict != "pass" else []:
        baseline.subjects.setdefault(name, EarlierSubject())
    return baseline
