"""Decides whether a check that has not passed blocks. It does, unless --allow-open or a quarantine excuses it."""

from .cells import Cell
from .policy import Column
from .status import Status
from .verdict import QuarantineState, Verdict


def mark_if_blocking(verdict: Verdict, name: str, column: Column, cell: Cell) -> None:
    # A column that is not required may lack results, but a failure blocks wherever it shows.
    if cell.status.passes or not (column.required or cell.status.is_a_failure):
        return
    if cell.status == Status.OPEN and verdict.policy.allow_open:
        if not _passed_in_baseline(verdict, name, column, cell.check):
            return
        cell.reason += " (it passed in the baseline, so --allow-open does not cover it)"
    # A check that is in quarantine still has to run.
    if cell.status not in (Status.MISSING, Status.NOT_RUN):
        for entry, standing in verdict.quarantine.items():
            if standing.state.in_force and (entry.case, entry.check) == (name, cell.check) and entry.holds_in(column.name):
                standing.state = QuarantineState.EXCUSES
                cell.quarantined = True
    cell.blocks = not cell.quarantined


def _passed_in_baseline(verdict: Verdict, name: str, column: Column, check: str) -> bool:
    """A bug that was fixed does not become a known one because somebody has marked it as open."""
    before = verdict.baseline.subjects.get(name) if verdict.baseline else None
    if before is None:
        return False
    # If the baseline did not require this back end, its best one stands in.
    others = (cell for cell in before.cells.values() if cell.status != Status.DOES_NOT_APPLY)
    earlier = before.cell_for(column) or min(others, key=lambda cell: cell.status, default=None)
    if earlier is None:
        return False
    if earlier.status == Status.OPEN and earlier.open_checks is not None:
        return check in before.checks and check not in earlier.open_checks
    return earlier.status.passes
