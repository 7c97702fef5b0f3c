"""Works out what report.html shows. The page itself is templates/report.html.jinja."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from . import loop_table
from .baseline import EarlierVerdict
from .cells import Cell
from .plot import plot
from .policy import Column
from .results import RATIOS, Outcome, Subject
from .status import BACKENDS, SCENARIO_STATUSES, Status
from .summary import headline
from .templating import render
from .text import one_line
from .verdict import Row, Verdict, blocks

FAILING = "Failing or open"


def tone(cell: Cell) -> str:
    """Returns the CSS class of a cell."""
    if cell.status in (Status.DOES_NOT_APPLY, Status.NOT_OFFERED):
        return "quiet"
    if cell.status == Status.ACCEPTED:
        return "excused"
    if cell.status.passes:
        return "good"
    if cell.quarantined or (cell.status == Status.OPEN and not cell.blocks):
        return "excused"
    return "bad" if cell.blocks or cell.status.failed else "quiet"


@dataclass
class Page:
    verdict: Verdict
    history: list[EarlierVerdict]
    out: Path

    def link(self, path: Path) -> str:
        return "./" + quote(os.fsencode(os.path.relpath(path, self.out)))

    def duration(self) -> str:
        ran_here = self.verdict.occasion.ran_here
        seconds = round(self.verdict.occasion.seconds if ran_here else self.verdict.results.seconds_in_tests)
        return f"{f'{seconds // 60} min ' if seconds >= 60 else ''}{seconds % 60} s{'' if ran_here else ' in the tests'}"

    def counts(self, rows: dict[str, Row], column: Column) -> tuple[str, str]:
        """Returns a column's statuses in words, and the CSS class of the worst."""
        cells = [row[column.name] for row in rows.values() if column.name in row]
        counts = Counter("passed" if tone(cell) == "good" else cell.label for cell in cells)
        parts = [
            f"{count} {'do not apply' if label == 'does not apply' and count > 1 else label}"
            for label, count in sorted(counts.items(), key=lambda item: (item[0] != "passed", item[0]))
        ]
        worst = max([Cell(Status.VERIFIED), *cells], key=lambda cell: cell.severity)
        return ", ".join(parts) or "not judged", tone(worst) if cells and (
            column.required or worst.status.is_a_failure
        ) else "quiet"

    def groups(self) -> list[tuple[str, dict[str, Row]]]:
        """Puts what has failed first, and the rest by family, so that the folded page does not grow with the suite."""
        failing: dict[str, Row] = {}
        tests: dict[str, Row] = {}
        families: dict[str, dict[str, Row]] = {}
        for name, row in (self.verdict.cases | self.verdict.tests).items():
            if any(cell.status.is_a_failure for cell in row.values()):
                failing[name] = row
            elif name in self.verdict.cases:
                families.setdefault(name.partition("/")[0], {})[name] = row
            elif row:
                tests[name] = row
        return [group for group in ((FAILING, failing), *sorted(families.items()), ("Test programs", tests)) if group[1]]

    def count_blocking(self, rows: dict[str, Row]) -> int:
        return sum(map(blocks, rows.values()))

    def shown_cells(self, row: Row) -> Row:
        required = self.verdict.policy.required
        return {column: cell for column, cell in row.items() if column in required or cell.status != Status.NOT_RUN}

    def shown_outcomes(self, subject: Subject) -> list[Outcome]:
        """One outcome stands for each check of a case: its worst, and of those the one nearest to a GPU."""
        shown = []
        for check in subject.checks:
            outcomes = [each for backend in BACKENDS for each in subject.outcomes.get((backend, check), [])]
            if ran := [each for each in outcomes if each.record and each.status != Status.NOT_RUN]:
                shown.append(max(reversed(ran), key=lambda outcome: outcome.status))
        return shown

    def history_of(self, name: str) -> list[tuple[Status | None, str]]:
        """Returns the worst status that each earlier verdict gave a case, with a line that says when."""
        marks = []
        for earlier in self.history if name in self.verdict.cases else []:
            cells = earlier.subjects[name].cells.values() if name in earlier.subjects else []
            worst = max((cell.status for cell in cells), default=None)
            marks.append((worst, f"{one_line(f'{earlier.date} {earlier.ours.commit[:12]}')}: {worst or 'not there'}"))
        return marks


def report_html(verdict: Verdict, history: list[EarlierVerdict], out: Path) -> str:
    """The page's links to logs start from the folder `out`."""
    page = Page(verdict, sorted(history, key=lambda earlier: earlier.date), out)
    names = {"Cell": Cell, "Status": Status, "FAILING": FAILING, "RATIOS": RATIOS, "plot": plot, "tone": tone}
    names |= {"SCENARIO_STATUSES": SCENARIO_STATUSES, "loop_table": loop_table}
    return render("report.html.jinja", page=page, verdict=verdict, headline=headline(verdict), **names)
