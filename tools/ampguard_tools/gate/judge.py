"""Judges each subject in each column, and then applies the rules. A tree passes only if all that is expected was seen."""

from .baseline import EarlierVerdict
from .causes import causes_in
from .cells import Cell, cell_of_loop, findings
from .changes import compare
from .differences import differences
from .excuses import mark_if_blocking
from .policy import Policy
from .quarantine import standing_of
from .results import Results, Subject
from .rules import RULES
from .runners import Scope, rest_of, scopes_of
from .status import Status
from .tree import Kind, Tree
from .verdict import Blocker, Occasion, Row, Verdict


def judge(tree: Tree, policy: Policy, results: Results, occasion: Occasion, baseline: EarlierVerdict | None) -> Verdict:
    verdict = Verdict(tree, policy, results, occasion, baseline)
    verdict.quarantine = {entry: standing_of(verdict, entry) for entry in policy.quarantine}
    required = scopes_of([column for column in policy.columns if column.required], results)
    if not policy.is_fleet and not occasion.ran_here:
        verdict.cases_alone = [scope.column.name for scope in required if not scope.has_tests]

    for name, subject in results.subjects.items():
        rows = verdict.tests if subject.kind == Kind.TEST else verdict.loops if name in tree.loops else verdict.cases
        rows[name] = _judge_row(verdict, name, [scope for scope in required if _is_needed(verdict, name, scope)])

    if baseline:
        verdict.changes = compare(verdict, baseline)
        verdict.differences = differences(verdict, baseline)
    for blocker in (blocker for rule in RULES for blocker in rule(verdict)):
        (verdict.accepted if blocker.accepted_as in policy.accepted else verdict.blockers).append(blocker)
    # An option that was left in a script would otherwise accept the next change too.
    for name in sorted(policy.accepted - {blocker.accepted_as for blocker in verdict.accepted}):
        verdict.blockers.append(Blocker("--accept names nothing that blocks", name))
    verdict.causes = causes_in(verdict)
    return verdict


def _is_needed(verdict: Verdict, name: str, scope: Scope) -> bool:
    if verdict.tree.subjects[name] != Kind.TEST:
        return True
    # A build with CUDA has no simulator to test.
    is_absent = name.startswith("simulator/") and scope.column.backend != "simulated"
    return not is_absent and scope.column.name not in verdict.cases_alone


def _judge_row(verdict: Verdict, name: str, required: list[Scope]) -> Row:
    """Whatever no required column looks at is judged in the other columns, so that no failure goes unseen."""
    subject = verdict.results.subjects[name]
    row = {scope.column.name: _judge_cell(verdict, name, subject, scope) for scope in required}
    rest = rest_of(subject, required)
    for column in verdict.policy.other_columns:
        is_listed = subject.kind != Kind.TEST and column in verdict.policy.columns
        if is_listed or rest.has_failed_on(column.backend):
            row[column.name] = _judge_cell(verdict, name, rest, Scope(column, set(), set()))
    return row


def _judge_cell(verdict: Verdict, name: str, subject: Subject, scope: Scope) -> Cell:
    column, obstacle = scope.column, verdict.occasion.obstacle
    repeat = verdict.policy.repeat if column.required and subject.kind != Kind.TEST else 1
    candidates = list(findings(subject, scope, repeat))
    if max(candidate.status for candidate in candidates) == Status.NOT_OFFERED:
        candidates.append(Cell(Status.NOT_RUN, "the loop offers too little for any scenario"))
    for candidate in candidates:
        candidate.look_for_a_pass(verdict.results.subjects[name])
        mark_if_blocking(verdict, name, column, candidate)
    cell = max(candidates, key=lambda candidate: candidate.severity)
    if cell.status == Status.MISSING and (obstacle or not column.required):
        return Cell(Status.NOT_RUN, obstacle if column.required else "not required", blocks=cell.blocks)
    has_a_pass = any(candidate.status.proves_something for candidate in candidates)
    if name in verdict.tree.loops:
        cell = cell_of_loop(cell, candidates)
    else:
        cell.open_checks = sorted({candidate.check for candidate in candidates if candidate.status == Status.OPEN})
        cell.other_failures = [each for each in candidates if each is not cell and each.blocks and each.outcome]
        applied = {each.check for each in subject.all_outcomes() if scope.counts(each) and each.status.was_tried}
        cell.idle_checks = [check for check in subject.checks if check not in applied]
    cell.has_a_pass = has_a_pass
    return cell
