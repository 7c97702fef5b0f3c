"""Works out what the results say of one case, loop or test program in one column."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from .records import ScenarioRecord
from .results import Outcome, Subject
from .runners import Duty, Scope
from .setups import Setup
from .status import HOST, Status
from .text import printable

NO_RESULT = "there is no result"


@dataclass
class Cell:
    status: Status
    reason: str = ""
    log: Path | None = None
    # This is the run that decided the cell, or else the file that tells of its crash.
    outcome: Outcome | None = None
    crash_file: Path | None = None
    # This is the most similar setup with which the failed check passes on the same back end.
    passes_with: Setup | None = None
    # This is the check that decided the cell, if one stands out from the others.
    check: str = ""
    on_host: bool = False
    blocks: bool = False
    quarantined: bool = False
    open_checks: list[str] = field(default_factory=list)
    has_a_pass: bool = False
    # These checks were not tried in the column, and these others block besides the one that decided the cell.
    idle_checks: list[str] = field(default_factory=list)
    other_failures: list["Cell"] = field(default_factory=list)
    # The cell of a loop holds one for each scenario that was judged, and the worst of whatever else went wrong.
    scenarios: dict[str, "Cell"] = field(default_factory=dict)
    remainder: "Cell | None" = None

    @property
    def record(self) -> ScenarioRecord | None:
        """Only the cell of one scenario has a record."""
        return self.outcome.scenario_record if self.outcome and not self.scenarios else None

    @property
    def parts(self) -> list["Cell"]:
        """Each part is reported by itself. Only a loop has more than one."""
        return [*self.scenarios.values(), *filter(None, [self.remainder])] or [self]

    @property
    def label(self) -> str:
        return f"{self.status}{', in quarantine' if self.quarantined else ''}"

    @property
    def severity(self) -> tuple[bool, Status]:
        return self.blocks, self.status

    def look_for_a_pass(self, subject: Subject) -> None:
        """Adds to the reason of a failure what differs where the same check passes."""
        if not (failed := self.outcome) or not self.status.failed or self.status == Status.FLAKY:
            return
        runs = subject.outcomes[failed.backend, failed.check]
        passing = {run.setup for run in runs if run.status.as_expected and run.status.was_tried} - {failed.setup}
        if passing:
            self.passes_with = min(sorted(passing), key=lambda setup: len(failed.setup.differences_from(setup)))
            self.reason = f"{failed.setup.contrast_with(self.passes_with)}: {self.reason}"


def findings(subject: Subject, scope: Scope, repeat: int) -> Iterator[Cell]:
    """Yields a candidate for the cell from each check and each crash. The worst of them becomes the cell."""
    yield Cell(Status.DOES_NOT_APPLY) if subject.outcomes else Cell(Status.MISSING, NO_RESULT)
    for backend in dict.fromkeys((scope.column.backend, HOST)):
        checks = {check: outcomes for (its, check), outcomes in subject.outcomes.items() if its == backend}
        for check, outcomes in checks.items():
            for cell in _judge_check([outcome for outcome in outcomes if scope.counts(outcome)], scope, repeat):
                # A check is not named where the whole back end was skipped or left out.
                all_alike = cell.status == Status.NOT_RUN or not any(checks.values())
                if cell.record or (cell.status > Status.VERIFIED and not all_alike):
                    cell.check = check
                cell.on_host = backend == HOST
                yield cell
    for crash in filter(scope.suffers, subject.unexplained_crashes()):
        yield Cell(crash.status, crash.message, crash.log, crash_file=crash.file)


def cell_of_loop(worst: Cell, candidates: list[Cell]) -> Cell:
    others = (cell for cell in candidates if not cell.record and not cell.status.passes)
    cell = Cell(worst.status) if worst.status.passes else replace(worst)
    cell.scenarios = {candidate.check: candidate for candidate in candidates if candidate.record}
    cell.remainder = max(others, key=lambda other: other.severity, default=None)
    return cell


def _judge_check(outcomes: list[Outcome], scope: Scope, repeat: int) -> Iterator[Cell]:
    if not outcomes:
        yield Cell(Status.MISSING, NO_RESULT)
        return
    yield _judge_outcomes(outcomes, repeat)
    unmet = scope.duties - {Duty.of(outcome) for outcome in outcomes}
    for runner in sorted(str(duty.runner) for duty in unmet if duty.kind == outcomes[0].kind):
        is_mixed = any(str(outcome.runner) == runner for outcome in outcomes)
        how = " with each LibTorch, compiler, set of flags and GPU that it has results of" if is_mixed else ""
        yield Cell(Status.MISSING, f"the runner in {printable(runner)} did not finish{how}")


def _judge_outcomes(outcomes: list[Outcome], repeat: int) -> Cell:
    # A runner that could not run a check says nothing against one that could.
    ran = [outcome for outcome in outcomes if outcome.status != Status.NOT_RUN]
    if not ran:
        return Cell(Status.NOT_RUN, outcomes[0].reason)
    setups = sorted({outcome.setup for outcome in ran}, reverse=True)
    cells = (_judge_with_one_setup([one for one in ran if one.setup == setup]) for setup in setups)
    cell = max(cells, key=lambda each: each.status)
    if cell.status.as_expected and (count := _count_runs(ran)) < repeat:
        return Cell(Status.MISSING, f"ran {count} of the {repeat} times asked for")
    return cell


def _judge_with_one_setup(outcomes: list[Outcome]) -> Cell:
    worst = max(outcomes, key=lambda outcome: outcome.status)
    passes = _count_runs([outcome for outcome in outcomes if outcome.status.as_expected])
    if passes and not worst.status.as_expected:
        reason = f"passed {passes} of {_count_runs(outcomes)} runs; {worst.reason}"
        return Cell(Status.FLAKY, reason, worst.log, worst)
    reason = "" if worst.status in (Status.VERIFIED, Status.RIGHT) else worst.reason
    return Cell(worst.status, reason, worst.log, worst)


def _count_runs(outcomes: list[Outcome]) -> int:
    """Counts processes, because a copy of a file is not another run."""
    return len({outcome.process for outcome in outcomes})
