"""What runners have left behind, parsed and checked but not yet judged."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from .records import Build, CheckRecord, Environment, ScenarioRecord
from .setups import Setup
from .status import HOST, Status
from .tree import Kind

# Benchmarks map the hardware, then the workload, then the name of a ratio to its value.
Benchmarks = dict[str, dict[str, dict[str, float]]]
RATIOS = ("vs_stock", "vs_chain", "vs_tuned", "of_floor")

# The gate files a failure of its own build as a test of this name.
THE_BUILD = "the build"


@dataclass
class Outcome:
    """How one run of one check, scenario or test ended on one back end."""

    kind: Kind
    backend: str
    check: str
    status: Status
    reason: str
    exception: str
    environment: Environment
    build: Build
    process: str
    runner: Path
    log: Path | None
    # A test has neither record.
    record: CheckRecord | None = None
    scenario_record: ScenarioRecord | None = None

    @property
    def setup(self) -> Setup:
        return Setup(self.environment, self.build)


@dataclass
class Crash:
    """A test process that Bazel or CTest saw fail or time out."""

    subject: str
    # The back end is empty if the process ran all of them.
    backend: str
    status: Status
    message: str
    file: Path
    log: Path | None


class Trouble(NamedTuple):
    """A file or a test that blocks and belongs to no case."""

    what: str
    why: str
    log: Path | None = None


@dataclass
class Subject:
    """What the results say of one case, loop or test program."""

    kind: Kind
    # Each key is a back end and a check that the subject has declared, whether or not it has run.
    outcomes: dict[tuple[str, str], list[Outcome]] = field(default_factory=dict)
    crashes: list[Crash] = field(default_factory=list)

    @property
    def checks(self) -> list[str]:
        return list(dict.fromkeys(check for _, check in self.outcomes))

    def all_outcomes(self) -> Iterator[Outcome]:
        return (outcome for outcomes in self.outcomes.values() for outcome in outcomes)

    @property
    def is_golden_run(self) -> bool:
        records = [outcome.record for outcome in self.all_outcomes() if outcome.record]
        return bool(records) and all(record.is_golden_run for record in records)

    @property
    def is_audit(self) -> bool:
        records = [outcome.record for outcome in self.all_outcomes() if outcome.record]
        return bool(records) and all(record.is_audit for record in records)

    def unexplained_crashes(self) -> Iterator[Crash]:
        """CTest reports a plain "Failed" for a process in which a check failed, and that check's record says why."""
        for crash in self.crashes:
            failed = (each for each in self.all_outcomes() if each.backend == (crash.backend or HOST) and each.status.failed)
            if crash.message != "Failed" or not any(crash.file.is_relative_to(each.runner) for each in failed):
                yield crash

    def has_failed_on(self, backend: str) -> bool:
        failed = any(outcome.backend == backend and outcome.status.is_a_failure for outcome in self.all_outcomes())
        return failed or any((crash.backend or HOST) == backend for crash in self.crashes)

    @property
    def evidence(self) -> str:
        """Each kind of evidence that the case's checks have."""
        kinds = {outcome.record.evidence for outcome in self.all_outcomes() if outcome.record}
        return "; ".join(sorted(kinds, reverse=True))


@dataclass
class Results:
    subjects: dict[str, Subject]
    benchmarks: Benchmarks = field(default_factory=dict)
    other_failures: list[Trouble] = field(default_factory=list)
    refused: list[Trouble] = field(default_factory=list)
    # These are the logs of whole runs, and the places that were read.
    logs: list[Path] = field(default_factory=list)
    seconds_in_tests: float = 0

    def all_outcomes(self) -> Iterator[Outcome]:
        return (outcome for subject in self.subjects.values() for outcome in subject.all_outcomes())

    def setups(self) -> dict[Setup, list[str]]:
        """Returns each setup with which a case or a loop ran, and the back ends that ran with it."""
        backends: dict[Setup, set[str]] = {}
        for outcome in self.all_outcomes():
            if outcome.kind != Kind.TEST and outcome.status.needed_its_backend:
                backends.setdefault(outcome.setup, set()).add(outcome.backend)
        return {setup: sorted(backends[setup]) for setup in sorted(backends)}
