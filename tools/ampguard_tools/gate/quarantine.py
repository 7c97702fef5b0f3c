"""The limits of a quarantine: how long an entry may last, and how much all of them may cover."""

import math
from collections.abc import Iterator
from datetime import timedelta

from .policy import Quarantine
from .tree import Kind
from .verdict import QuarantineState, Standing, Verdict

LONGEST = timedelta(days=90)
# Of this many checks, one may be in quarantine.
CHECKS_FOR_EACH_ENTRY = 10
NOUNS = {Kind.CASE: "ampguard's cases", Kind.OWN_CASE: "the project's cases", Kind.TEST: "the test programs"}


def standing_of(verdict: Verdict, entry: Quarantine) -> Standing:
    today, subject = verdict.occasion.began.date(), verdict.results.subjects.get(entry.case)
    earlier = verdict.baseline.subjects.get(entry.case) if verdict.baseline else None
    since = min(today, earlier.quarantined_since.get(entry.check, today)) if earlier else today
    is_renewed = entry.until - since > LONGEST
    # A renewal that has been accepted begins a new term.
    if is_renewed and entry.case in verdict.policy.accepted:
        since = today
    if today > entry.until:
        state = QuarantineState.EXPIRED
    elif entry.until - today > LONGEST:
        state = QuarantineState.ENDS_TOO_LATE
    # A subject that left no result has not said what its checks are.
    elif subject is None or (subject.checks and entry.check not in subject.checks):
        state = QuarantineState.NAMES_NO_CHECK
    else:
        state = QuarantineState.NOT_NEEDED
    return Standing(state, since, is_renewed and state.in_force)


def excesses(verdict: Verdict) -> Iterator[str]:
    """Says where the quarantine covers too much. A project's few cases are counted apart from ampguard's many."""
    in_force = [entry for entry, standing in verdict.quarantine.items() if standing.state.in_force]
    for kind, noun in NOUNS.items():
        subjects = {name: subject for name, subject in verdict.results.subjects.items() if subject.kind == kind}
        count = sum(len(subject.checks) or 1 for subject in subjects.values())
        most = min(math.ceil(count / CHECKS_FOR_EACH_ENTRY), count - 1)
        for column in verdict.policy.required:
            covered = {(entry.case, entry.check) for entry in in_force if entry.case in subjects and entry.holds_in(column)}
            if covered and len(covered) > most:
                yield f"{len(covered)} of the {count} checks of {noun} on {column}, where the most is {most}"
    for name, row in verdict.rows.items():
        cells = [row[column] for column in verdict.policy.required if column in row]
        if any(cell.quarantined for cell in cells) and not any(cell.has_a_pass for cell in cells):
            yield f"no check of {name} passes in any environment"
