"""Writes the verdict in short, for a terminal and as Markdown."""

from collections.abc import Iterator
from typing import NamedTuple

from .git import WITH_CHANGES
from .loop_table import counts, in_one_line
from .status import Status
from .templating import render
from .text import counted, one_line
from .verdict import Row, Verdict, blocks

# Past this many cases, only those that block get a row on a terminal, and past as many of those, none does.
MAX_ROWS = 60
MAX_BLOCKERS_OF_A_CAUSE = 3
MAX_CHANGES_OF_A_KIND = 20
MAX_DETAILS_OF_A_DIFFERENCE = 10
MAX_LINE = 400


class Item(NamedTuple):
    text: str
    command: str = ""


def headline(verdict: Verdict) -> str:
    """Says what the verdict rests on, and what it leaves out."""
    required = verdict.policy.required
    tests = sum(1 for row in verdict.tests.values() if row)
    golden = sum(subject.is_golden_run for name, subject in verdict.results.subjects.items() if name in verdict.cases)
    audits = sum(subject.is_audit for subject in verdict.results.subjects.values())
    kinds = {"case": len(verdict.cases) - golden - audits, "golden run": golden, "audit": audits}
    kinds |= {"loop": len(verdict.loops), "test program": tests}
    *first, last = [counted(count, kind) for kind, count in kinds.items() if count] or ["0 cases"]
    judged = f"{', '.join(first)} and {last}" if first else last
    alone = ", ".join(verdict.cases_alone)
    alone = alone and f" On {alone} it covers the cases alone, and no test of the kernels or the library."
    if not verdict.passed:
        return f"{counted(len(verdict.causes), 'cause')}; {judged} required on {', '.join(required)}.{alone}"

    rows = [row.values() for row in verdict.rows.values()]
    excuses = {
        "open and allowed": sum(any(cell.status == Status.OPEN and not cell.quarantined for cell in row) for row in rows),
        "failing in quarantine": sum(any(cell.quarantined for cell in row) for row in rows),
        "with accepted failures": sum(any(counts(cell)[Status.ACCEPTED] for cell in row) for row in rows),
    }
    excused = " and ".join(f"{count} {excuse}" for excuse, count in excuses.items() if count)
    no_gpu = "" if "cuda" in verdict.policy.backends else " This verdict says nothing about a GPU."
    text = f"{judged} judged on {', '.join(required)}{excused and f', of which {excused}'}.{no_gpu}{alone}"
    if verdict.accepted:
        text += f" It rests on --accept for {counted(len(verdict.accepted), 'change')}."
    if any(checkout.commit.endswith(WITH_CHANGES) for checkout in (verdict.occasion.checkout, verdict.occasion.project)):
        text += " It is about a working tree that differs from its commit."
    return text


def _shortened(text: str) -> str:
    line = one_line(text)
    return line if len(line) <= MAX_LINE else f"{line[:MAX_LINE]}..."


def _at_most(count: int, items: list[Item]) -> list[Item]:
    return items if len(items) <= count else [*items[:count], Item(f"and {len(items) - count} more")]


def _differences(verdict: Verdict) -> Iterator[tuple[str, list[str]]]:
    for text, details in verdict.differences:
        items = _at_most(MAX_DETAILS_OF_A_DIFFERENCE, [Item(_shortened(detail)) for detail in details])
        yield one_line(text), [item.text for item in items]


def _sections(verdict: Verdict) -> Iterator[tuple[str, list[Item]]]:
    for cause in verdict.causes:
        items = [Item((each.row and f"{each.subject}: ") + _shortened(each.reason), each.rerun) for each in cause.blockers]
        yield (
            cause.title,
            _at_most(MAX_BLOCKERS_OF_A_CAUSE, items) + ([Item(cause.consequence)] if cause.consequence else []),
        )
    if verdict.accepted:
        items = [Item(_shortened(f"{each.subject}: {each.reason}")) for each in verdict.accepted]
        yield "accepted with --accept", _at_most(MAX_CHANGES_OF_A_KIND, items)
    if verdict.quarantine:
        lines = (
            f"{entry.check} of {entry.case}{entry.environment and f' on {entry.environment}'}, "
            f"until {entry.until} ({standing.state}): {entry.reason}"
            for entry, standing in verdict.quarantine.items()
        )
        yield "in quarantine", [Item(_shortened(line)) for line in lines]
    for heading, changes in verdict.changes_by_heading().items():
        yield f"{heading}, against the baseline", _at_most(MAX_CHANGES_OF_A_KIND, [Item(change) for change in changes])
    if verdict.loops:
        required = {name: {column: row[column] for column in verdict.policy.required} for name, row in verdict.loops.items()}
        yield "loops", [Item(f"{name}: {in_one_line(row)}") for name, row in required.items()]


def _blocks_in(row: Row, column: str) -> bool:
    return column in row and row[column].blocks


def _table(verdict: Verdict) -> Iterator[str]:
    rows = {name: row for name, row in verdict.cases.items() if len(verdict.cases) <= MAX_ROWS or blocks(row)}
    if not 0 < len(rows) <= MAX_ROWS:
        return
    columns = [
        each.name for each in verdict.columns if each.required or any(_blocks_in(row, each.name) for row in rows.values())
    ]
    lines = [
        ["case", *columns],
        *([name, *(row[each].label if each in row else "" for each in columns)] for name, row in rows.items()),
    ]
    widths = [max(len(line[0]) for line in lines), *(max(14, len(column)) for column in columns)]
    for line in lines:
        yield "  ".join(one_line(text).ljust(width) for text, width in zip(line, widths)).rstrip()


def terminal_text(verdict: Verdict) -> str:
    lines = []
    for text, details in _differences(verdict):
        lines += [f"  {text}", *(f"    {detail}" for detail in details)]
    lines = [*(["What differs from the baseline", *lines, ""] if lines else []), *_table(verdict)]
    for title, items in _sections(verdict):
        lines += ["", one_line(title)]
        for item in items:
            lines += [f"  {one_line(item.text)}", *([f"    {one_line(item.command)}"] if item.command else [])]
    return "\n".join([*lines, "", f"{'PASS' if verdict.passed else 'BLOCK'}: {headline(verdict)}"])


def summary_markdown(verdict: Verdict) -> str:
    parts = {"headline": headline(verdict), "differences": list(_differences(verdict)), "sections": _sections(verdict)}
    return render("summary.md.jinja", verdict=verdict, **parts)
