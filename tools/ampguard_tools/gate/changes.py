"""Compares a verdict with its baseline. A change that leaves the release with less proof blocks until it is accepted."""

from collections.abc import Iterator

from .baseline import EarlierSubject, EarlierVerdict
from .cells import Cell
from .policy import Column
from .recordings import changed_recordings
from .status import Status
from .tree import Kind
from .verdict import Change, Verdict


def compare(verdict: Verdict, baseline: EarlierVerdict) -> list[Change]:
    comparisons = (_subjects, _checks, _statuses, changed_recordings, _requirements, _benchmarks)
    return [change for comparison in comparisons for change in comparison(verdict, baseline)]


def _new_tests(verdict: Verdict, baseline: EarlierVerdict) -> set[str]:
    """A test has moved if a program has it that did not have it before."""
    return {
        test
        for name in verdict.tests
        for test in verdict.results.subjects[name].checks
        if name not in baseline.subjects or test not in baseline.subjects[name].checks
    }


def _subjects(verdict: Verdict, baseline: EarlierVerdict) -> Iterator[Change]:
    rows, new_tests = verdict.rows, _new_tests(verdict, baseline)
    for name in sorted(rows.keys() - baseline.subjects.keys()):
        # An older verdict names only the test programs that it has judged.
        if rows[name]:
            yield Change("added", name)
    yield from (Change("moved", f"{old} to {new}") for old, new in sorted(baseline.moves.items()))
    for name in sorted(baseline.subjects.keys() - rows.keys()):
        before = baseline.subjects[name]
        if before.is_test and before.lists_its_checks and before.checks and before.checks <= new_tests:
            yield Change("moved", f"the tests of {name} to other programs")
        else:
            yield Change("removed", name, f"a {before.noun} was removed", name)


def _checks(verdict: Verdict, baseline: EarlierVerdict) -> Iterator[Change]:
    rows, new_tests = verdict.rows, _new_tests(verdict, baseline)
    for name in sorted(baseline.subjects.keys() & rows.keys()):
        before = baseline.subjects[name]
        # A subject that left no result has not said what its checks are.
        if checks := set(verdict.results.subjects[name].checks):
            for check in sorted(before.checks - checks - (new_tests if before.is_test else set())):
                noun = "test" if before.is_test else "check"
                yield Change("removed_checks", f"{check} of {name}", f"a {noun} was removed", name)


def _statuses(verdict: Verdict, baseline: EarlierVerdict) -> Iterator[Change]:
    rows = verdict.rows
    for name in sorted(baseline.subjects.keys() & rows.keys()):
        before, is_loop = baseline.subjects[name], name in verdict.loops
        withdrawn: dict[str, list[str]] = {}
        for column in (column for column in verdict.policy.columns if column.required and column.name in rows[name]):
            for kind, text in (_in_a_loop if is_loop else _in_a_case)(name, before, column, rows[name][column.name]):
                if kind == "withdrawn":
                    withdrawn.setdefault(text, []).append(column.name)
                else:
                    yield Change(kind, f"{text} on {column.name}")
        blocks_as = "a scenario was withdrawn" if is_loop else "a check no longer applies"
        yield from (Change("withdrawn", f"{text} on {', '.join(on)}", blocks_as, name) for text, on in withdrawn.items())


def _in_a_case(name: str, before: EarlierSubject, column: Column, cell: Cell) -> Iterator[tuple[str, str]]:
    if not (earlier := before.cell_for(column)):
        return
    if earlier.status.passes != cell.status.passes:
        yield "fixed" if cell.status.passes else "newly_failing", name
    if cell.blocks:
        return
    if earlier.idle_checks is not None:
        for check in sorted(before.checks.intersection(cell.idle_checks) - set(earlier.idle_checks)):
            yield "withdrawn", f"{check} of {name} no longer applies"
    elif cell.status == Status.DOES_NOT_APPLY and earlier.status.was_tried:
        yield "withdrawn", f"{name} no longer applies"


def _in_a_loop(name: str, before: EarlierSubject, column: Column, cell: Cell) -> Iterator[tuple[str, str]]:
    # A loop offers the same on every back end, so any column of the baseline shows what it played.
    played = {each for old in before.cells.values() for each, was in old.scenarios.items() if was != Status.NOT_OFFERED}
    earlier = before.cell_for(column)
    if earlier and earlier.status.passes and not cell.status.passes and (cell.remainder or not cell.scenarios):
        yield "newly_failing", name
    for scenario, now in cell.scenarios.items():
        was = earlier.scenarios.get(scenario) if earlier else None
        if (was, now.status) == (Status.RIGHT, Status.ACCEPTED) or (now.status == Status.NOT_OFFERED and scenario in played):
            yield "withdrawn", f"{scenario} of {name} is now {now.status}"
        elif was and was.passes and now.status.failed:
            yield "newly_failing", f"{scenario} of {name}"
        elif was and was >= Status.ACCEPTED and now.status == Status.RIGHT:
            yield "fixed", f"{scenario} of {name}"


def _requirements(verdict: Verdict, baseline: EarlierVerdict) -> Iterator[Change]:
    has_tests = Kind.TEST in verdict.tree.subjects.values()
    for earlier in baseline.columns:
        heirs = {column.name for column in verdict.policy.columns if column.required and column.demands_all_of(earlier)}
        had_tests = any(subject.is_test and earlier.name in subject.cells for subject in baseline.subjects.values())
        if not heirs:
            text = earlier.name + ("" if earlier.description == earlier.name else f", which is {earlier.description}")
            yield Change("no_longer_required", text, "an environment is no longer required", earlier.name)
        elif had_tests and has_tests and heirs <= set(verdict.cases_alone):
            text = f"the test programs on {earlier.name}"
            yield Change("no_longer_required", text, "the test programs were not judged", earlier.name)


def _benchmarks(verdict: Verdict, baseline: EarlierVerdict) -> Iterator[Change]:
    for hardware, workloads in sorted(baseline.benchmarks.items()):
        for workload, earlier_ratios in sorted(workloads.items()):
            ratios = verdict.results.benchmarks.get(hardware, {}).get(workload, {})
            if not ratios:
                yield Change("not_compared", f"{workload} on {hardware}")
            for ratio in sorted(ratios.keys() & earlier_ratios.keys()):
                old, new = earlier_ratios[ratio], ratios[ratio]
                if new < old * (1 - verdict.policy.max_slowdown):
                    text = f"{workload} on {hardware}: {ratio} fell from {old:.3g} to {new:.3g}"
                    yield Change("slower", text, "a benchmark ratio fell", workload)
