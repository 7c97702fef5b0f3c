"""Says what a failed cell has that another may share. causes.py takes cells that share any of it for one cause."""

import re

from .cells import Cell
from .status import Status

Symptom = tuple[object, ...]

# A difference in these facts alone is one that the team has made, and can take back.
OF_THE_BUILD = {"compiler", "flags", "build"}


def without_numbers(text: str) -> str:
    """A digit within a word stays, because conv1d is not conv2d."""
    return re.sub(r"\b[0-9]+\b", "", text)


def message_of(cell: Cell) -> str:
    """Returns the words in which a cell names its own cause. Wrong values have none."""
    if cell.status in (Status.NOT_RUN, Status.MISSING, Status.CRASHED, Status.TIMED_OUT):
        return cell.reason
    if not cell.outcome or cell.outcome.status != Status.REGRESSED:
        return ""
    is_audit = cell.outcome.record and cell.outcome.record.is_audit
    # LibTorch puts a stack trace after the first line of its exceptions, and an audit its shapes and errors.
    return (cell.outcome.exception or (cell.outcome.reason if is_audit else "")).partition("\n")[0]


def symptoms_of(name: str, cell: Cell, columns: tuple[str, ...]) -> dict[Symptom, str]:
    """Maps each symptom to its description. `columns` are all those in which the subject blocks."""
    if message := message_of(cell):
        # Only an exception loses its numbers: two runners' folders, or two exit statuses, may differ in nothing else.
        return {("message", without_numbers(message) if cell.outcome and cell.outcome.exception else message): message}
    symptoms: dict[Symptom, str] = {}
    if cell.outcome and cell.passes_with and cell.outcome.setup.differences_from(cell.passes_with).keys() <= OF_THE_BUILD:
        contrast = cell.outcome.setup.contrast_with(cell.passes_with)
        symptoms["build", contrast] = contrast
    record, family = cell.outcome and cell.outcome.record, name.partition("/")[0]
    if record and cell.outcome and cell.outcome.status == Status.REGRESSED:
        if record.parts_at:
            symptoms["curve", family, columns] = "the run parts from its curve"
        for violation in record.fixed.violations[:1]:
            observation = violation.partition(": ")[0]
            symptoms["value", violation, columns] = violation
            symptoms["observation", observation, family, columns] = f"wrong values of {observation}"
    return symptoms | {("subject", name): ""}
