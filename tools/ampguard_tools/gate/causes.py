"""Groups blockers by what explains them, so that a report says each thing once."""

import shlex
from collections import Counter
from collections.abc import Iterator

from .records import ScenarioCause
from .rules import BUILD_FAILED, REFUSED_INPUT
from .status import Status
from .symptoms import Symptom, message_of, symptoms_of, without_numbers
from .text import counted
from .verdict import Blocker, Cause, Verdict

# Fewer cases than this can fail together by chance, even if they are most of the suite.
MANY_CASES = 10


def causes_in(verdict: Verdict) -> list[Cause]:
    """Returns the likeliest root first: what belongs to no cell, the groups of cells by size, and then the scenarios."""
    general: dict[tuple[str, str], Cause] = {}
    for blocker in verdict.blockers:
        if not blocker.row:
            key = (blocker.subject, without_numbers(blocker.shared_reason))
            general.setdefault(key, Cause(blocker.subject, blocker.shared_reason)).blockers.append(blocker)
    for cause in general.values():
        if names := [*dict.fromkeys(blocker.accepted_as for blocker in cause.blockers if blocker.accepted_as)]:
            cause.consequence = f"If you meant this, give the gate --accept {shlex.join(names)}"
    root = next((cause for cause in general.values() if cause.title in (BUILD_FAILED, REFUSED_INPUT)), None)

    by_status: dict[Status, list[Blocker]] = {}
    for blocker in verdict.blockers:
        if blocker.cell and not blocker.cell.record:
            by_status.setdefault(blocker.cell.status, []).append(blocker)
    if root and (left_without_result := by_status.pop(Status.MISSING, None)):
        root.consequence = _title(verdict, left_without_result, "left with no result") + "."
    groups = [cause for status, blockers in by_status.items() for cause in _causes_of_cells(verdict, status, blockers)]
    by_size = sorted(groups, key=lambda cause: (-len(cause.blockers), cause.title, cause.detail))
    return [*general.values(), *by_size, *_causes_of_scenarios(verdict)]


def _causes_of_cells(verdict: Verdict, status: Status, blockers: list[Blocker]) -> Iterator[Cause]:
    """Two cells have one cause if a chain of shared symptoms leads from one to the other."""
    rows = verdict.rows
    columns = {each.row: tuple(name for name, cell in rows[each.row].items() if cell.blocks) for each in blockers}
    cases_failing_in = Counter(where for name, where in columns.items() if name in verdict.cases)
    symptoms = []
    for blocker in blockers:
        assert blocker.cell
        where = columns[blocker.row]
        symptoms.append(symptoms_of(blocker.row, blocker.cell, where))
        if not message_of(blocker.cell) and cases_failing_in[where] >= max(MANY_CASES, len(verdict.cases) // 2 + 1):
            symptoms[-1]["most cases", where] = "most cases fail there"

    groups: list[tuple[set[Symptom], list[int]]] = []
    for index, its in enumerate(symptoms):
        linked = [group for group in groups if not group[0].isdisjoint(its)]
        groups = [group for group in groups if group[0].isdisjoint(its)]
        groups.append((set(its).union(*(group[0] for group in linked)), [index, *(i for group in linked for i in group[1])]))
    for _, members in groups:
        first, *others = (symptoms[index] for index in sorted(members))
        shared = (text for symptom, text in first.items() if all(symptom in other for other in others))
        group = [blockers[index] for index in sorted(members)]
        yield Cause(_title(verdict, group, str(status)), next(filter(None, shared), ""), group)


def _causes_of_scenarios(verdict: Verdict) -> Iterator[Cause]:
    """A scenario's record names its cause. The most basic cause has the lowest order."""
    groups: dict[ScenarioCause, list[Blocker]] = {}
    for blocker in verdict.blockers:
        if blocker.cell and blocker.cell.record:
            groups.setdefault(blocker.cell.record.scenario.cause, []).append(blocker)
    for cause in sorted(groups):
        title = f"{_title(verdict, groups[cause], 'wrong')}: {cause.title}"
        yield Cause(title, cause.fix, groups[cause], f"Usual fix: {cause.fix}")


def _title(verdict: Verdict, blockers: list[Blocker], status: str) -> str:
    rows, columns = {blocker.row for blocker in blockers}, {blocker.column for blocker in blockers}
    kinds = {"case": verdict.cases, "loop": verdict.loops, "test program": verdict.tests}
    subjects = [
        min(names) if len(names) == 1 else counted(len(names), noun)
        for noun, of_kind in kinds.items()
        if (names := rows & of_kind.keys())
    ]
    where = ", ".join(column.name for column in verdict.columns if column.name in columns)
    return f"{' and '.join(subjects)}: {status} on {where}"
