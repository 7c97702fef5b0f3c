"""The rules of a release. Each yields a blocker for every way in which it is broken, and a tree with none passes.

To add a rule, write a function with @rule here, and add a row to the table in docs/suite/releasing.md. The reports need
no change. Blockers are listed in the order of the rules. One that has `accepted_as` gives way to --accept.
"""

from collections.abc import Callable, Iterator

from .cells import Cell
from .quarantine import LONGEST, excesses
from .rerun import Reruns
from .results import THE_BUILD, Trouble
from .symptoms import message_of, without_numbers
from .text import printable
from .tree import Kind
from .verdict import Blocker, QuarantineState, Verdict

Rule = Callable[[Verdict], Iterator[Blocker]]
RULES: list[Rule] = []

BUILD_FAILED = "the build failed"
REFUSED_INPUT = "refused input"


def rule(function: Rule) -> Rule:
    RULES.append(function)
    return function


def _blocker(subject: str, trouble: Trouble) -> Blocker:
    return Blocker(subject, printable(f"{trouble.what}: {trouble.why}"), trouble.log, printable(trouble.why))


def _unlike_failures(cell: Cell) -> list[Cell]:
    """The worst check speaks for its case, except for those that name another cause in their own words."""
    named = {without_numbers(message_of(each)): each for each in reversed([cell, *cell.other_failures])}
    return [cell, *(each for message, each in reversed(named.items()) if message and each is not cell)]


@rule
def no_cell_fails_or_is_missing(verdict: Verdict) -> Iterator[Blocker]:
    """A failure blocks in any column, and a lack of results in those that are required."""
    # One obstacle is one blocker, however many cases it stops.
    if verdict.occasion.obstacle:
        yield Blocker("nothing was run", verdict.occasion.obstacle)
        return
    columns, reruns = {column.name: column for column in verdict.columns}, Reruns(verdict)
    for name, row in sorted(verdict.rows.items()):
        for column, whole in row.items():
            for cell in (each for part in whole.parts if part.blocks for each in _unlike_failures(part)):
                reason = f"{cell.status}{cell.check and f' in {cell.check}'}: {cell.reason}"
                rerun = reruns.command(name, columns[column].backend, cell)
                yield Blocker(f"{name} on {column}", reason, cell.log, row=name, column=column, rerun=rerun, cell=cell)


@rule
def something_passes_in_each_required_column(verdict: Verdict) -> Iterator[Blocker]:
    for column in verdict.policy.required:
        cells = [row[column] for row in verdict.cases.values()]
        if cells and not any(cell.has_a_pass or cell.blocks for cell in cells):
            yield Blocker("nothing passed", f"every check on {column} is excused or does not apply")


@rule
def there_are_cases(verdict: Verdict) -> Iterator[Blocker]:
    kinds = verdict.tree.subjects
    if not any(kinds[name] == Kind.CASE for name in verdict.cases):
        yield Blocker("no cases", "the tree has no cases/<family>/<name>.cc")
    # A project may have nothing but a loop.
    if verdict.tree.project and Kind.OWN_CASE not in kinds.values():
        yield Blocker("no cases", "the project has no cases/<family>/<name>.cc")


@rule
def every_input_is_readable(verdict: Verdict) -> Iterator[Blocker]:
    for trouble in verdict.results.refused:
        yield _blocker(REFUSED_INPUT, trouble)


@rule
def nothing_else_failed(verdict: Verdict) -> Iterator[Blocker]:
    """A failure blocks even if it belongs to no case, loop or test program of the tree."""
    for trouble in verdict.results.other_failures:
        yield _blocker(BUILD_FAILED if trouble.what == THE_BUILD else "another test failed", trouble)


@rule
def every_source_of_a_case_is_built(verdict: Verdict) -> Iterator[Blocker]:
    for file, why in verdict.tree.strays.items():
        yield _blocker("a file is not taken for a case", Trouble(file, why))


@rule
def git_tracks_every_source(verdict: Verdict) -> Iterator[Blocker]:
    for path in verdict.occasion.checkout.forgotten + verdict.occasion.project.forgotten:
        yield Blocker("a source was never added to git", path, accepted_as=path)


@rule
def every_quarantine_is_in_force(verdict: Verdict) -> Iterator[Blocker]:
    for entry, standing in verdict.quarantine.items():
        text = f"{entry.check} of {entry.case}, until {entry.until}"
        if standing.state == QuarantineState.ENDS_TOO_LATE:
            text += f", which is more than {LONGEST.days} days from now"
        if not standing.state.in_force:
            yield Blocker(f"a quarantine {standing.state}", f"{text}: {entry.reason}")
        elif standing.is_renewed:
            text += f", which with the baseline's entry is more than {LONGEST.days} days"
            yield Blocker("a quarantine was renewed", f"{text}: {entry.reason}", accepted_as=entry.case)


@rule
def the_quarantine_covers_little(verdict: Verdict) -> Iterator[Blocker]:
    yield from (Blocker("the quarantine covers too much", excess) for excess in excesses(verdict))


@rule
def nothing_of_the_baseline_is_lost(verdict: Verdict) -> Iterator[Blocker]:
    """changes.py says which changes are losses: of a case, a check, a test, a recording, an environment or speed."""
    for change in (change for change in verdict.changes if change.blocks_as):
        yield Blocker(change.blocks_as, change.text, accepted_as=change.accepted_as)
