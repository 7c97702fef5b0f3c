"""Writes the outcomes on several releases as Markdown."""

from collections import Counter, defaultdict

from ..gate.text import one_line, printable
from .outcomes import GREEN, NOT_BUILT, Outcome
from .releases import Release

MAX_REASON = 300


def _code(text: str) -> str:
    return "`" + one_line(printable(text)).replace("`", "'").replace("|", "\\|") + "`"


def _table(corner: str, releases: list[Release], rows: dict[str, list[str]]) -> list[str]:
    lines = [[corner, *map(str, releases)], ["---"] * (len(releases) + 1), *([name, *row] for name, row in rows.items())]
    return [f"| {' | '.join(line)} |" for line in lines]


def _cell(outcomes: list[Outcome]) -> str:
    backends = defaultdict(list)
    for outcome in outcomes:
        backends[outcome.status].append(outcome.backend)
    cells = [
        status if len(backends) == 1 else f"{status} ({', '.join(filter(None, names)) or 'all'})"
        for status, names in backends.items()
    ]
    return ", ".join(cells) or "-"


def _rows(matrix: dict[Release, list[Outcome]]) -> dict[str, dict[Release, list[Outcome]]]:
    """Returns the outcomes of each check that needs a row, and of each case that gave no checks somewhere."""
    rows: dict[str, dict[Release, list[Outcome]]] = defaultdict(lambda: {release: [] for release in matrix})
    for release, outcomes in matrix.items():
        nothing_built = len({each.case for each in outcomes}) > 1 and all(each.status == NOT_BUILT for each in outcomes)
        for each in outcomes:
            name = "Every case" if nothing_built else _code(f"{each.case} {each.check}")
            rows[name if each.check or nothing_built or not each.backend else f"{name} on cuda"][release].append(each)
    # The checks of a case that was not built differ only by being absent, and the case's own row says so once.
    lost = {(release, each.case, each.backend == "cuda") for release in matrix for each in matrix[release] if not each.check}

    def needs_a_row(row: dict[Release, list[Outcome]]) -> bool:
        seen = {each._replace(reason="") for outcomes in row.values() for each in outcomes}
        statuses = {release: {(each.backend, each.status) for each in outcomes} for release, outcomes in row.items()}
        return any(each.status not in GREEN for each in seen) or any(
            (each.backend, each.status) not in statuses[release] and (release, each.case, each.backend == "cuda") not in lost
            for each in seen
            for release in row
        )

    return {name: row for name, row in sorted(rows.items()) if needs_a_row(row)}


def start_of(reason: str) -> str:
    return printable(one_line(reason)[:MAX_REASON])


def markdown_of(matrix: dict[Release, list[Outcome]]) -> str:
    releases = list(matrix)
    counts = [Counter(outcome.status for outcome in outcomes) for outcomes in matrix.values()]
    found = {status for count in counts for status in count}
    statuses = [status for status in GREEN if status in found] + sorted(found.difference(GREEN))
    lines = _table("Status", releases, {status: [str(count[status]) for count in counts] for status in statuses})
    if not (rows := _rows(matrix)):
        return "\n".join([*lines, "", "Every check is green, and has the same status on each release."])
    lines += ["", *_table("Check", releases, {name: list(map(_cell, row.values())) for name, row in rows.items()})]
    reasons = [
        f"- {name}, {release}: {_code(start_of(red.reason) or red.status)}"
        for name, row in rows.items()
        for release, outcomes in row.items()
        if (red := next((each for each in outcomes if each.is_red), None))
    ]
    return "\n".join([*lines, "", *reasons]).rstrip()
