"""Decides which results count in a column, and which runners owe it a result.

A runner is one folder of results. A runner that has run anything in a column has to have finished there, so that a
machine which stopped halfway is not hidden by one that did not.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from .policy import Column
from .records import Environment
from .results import Crash, Outcome, Results, Subject
from .status import HOST
from .tree import Kind


class Duty(NamedTuple):
    """A runner's duty to have a result for every subject of one kind."""

    kind: Kind
    runner: Path
    # A second run may have written over half of a folder, so its cases have to be whole for each environment. The tests
    # have none here, because only some of them link LibTorch.
    environment: Environment | None = None

    @classmethod
    def of(cls, outcome: Outcome) -> "Duty":
        return cls(outcome.kind, outcome.runner, None if outcome.kind == Kind.TEST else outcome.environment)


@dataclass
class Scope:
    """The part of the results that one column looks at."""

    column: Column
    duties: set[Duty]
    all_runners: set[Path]

    @property
    def has_tests(self) -> bool:
        return any(duty.kind == Kind.TEST for duty in self.duties)

    def counts(self, outcome: Outcome) -> bool:
        """A test with no back end counts wherever its runner's other tests do."""
        here = outcome.backend == self.column.backend or (outcome.backend == HOST and Duty.of(outcome) in self.duties)
        return here and self.column.matches(outcome.environment)

    def suffers(self, crash: Crash) -> bool:
        """A crash names no environment, so it counts here unless it is known to have happened in another."""
        if not self.column.required:
            return (crash.backend or HOST) == self.column.backend
        if crash.backend not in ("", self.column.backend):
            return False
        if not self.column.gpu and not self.column.libtorch:
            return True
        holders = [runner for runner in self.all_runners if crash.file.is_relative_to(runner)]
        nearest = max(holders, key=lambda runner: len(runner.parts), default=None)
        return nearest is None or any(duty.runner == nearest for duty in self.duties)


def _duties_in(column: Column, results: Results) -> set[Duty]:
    duties = {
        Duty.of(outcome)
        for outcome in results.all_outcomes()
        if outcome.backend == column.backend and outcome.status.needed_its_backend and column.matches(outcome.environment)
    }
    with_cases, with_tests = ({duty.runner for duty in duties if duty.kind == kind} for kind in (Kind.CASE, Kind.TEST))
    # A runner may have stopped between the tests and the cases, so once any runner has tests, each one owes both.
    if with_tests:
        duties |= {Duty(Kind.TEST, runner) for runner in with_cases}
        duties |= {Duty(Kind.CASE, runner) for runner in with_tests - with_cases}
    return duties


def scopes_of(columns: list[Column], results: Results) -> list[Scope]:
    runners = {outcome.runner for outcome in results.all_outcomes() if outcome.status.needed_its_backend}
    return [Scope(column, _duties_in(column, results), runners) for column in columns]


def rest_of(subject: Subject, scopes: list[Scope]) -> Subject:
    """Returns the results of a subject that none of these scopes looks at."""
    outcomes = {
        key: [outcome for outcome in outcomes if not any(scope.counts(outcome) for scope in scopes)]
        for key, outcomes in subject.outcomes.items()
    }
    crashes = [crash for crash in subject.unexplained_crashes() if not any(scope.suffers(crash) for scope in scopes)]
    return Subject(subject.kind, outcomes, crashes)
