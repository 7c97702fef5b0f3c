"""Compares a verdict with its baseline. Only the cases and the benchmark are compared, and not the test programs."""

from .baseline import EarlierVerdict
from .verdict import Changes, Verdict


def compare(verdict: Verdict, baseline: EarlierVerdict) -> Changes:
    changes = Changes(
        added=sorted(verdict.cases.keys() - baseline.cases.keys()),
        moved=sorted(f"{old} to {new}" for old, new in baseline.moves.items()),
        removed=sorted(baseline.cases.keys() - verdict.cases.keys()),
    )
    for name in sorted(baseline.cases.keys() & verdict.cases.keys()):
        before = baseline.cases[name]
        # A case that left no result has not said what its checks are.
        if checks := verdict.results.subjects[name].checks:
            changes.removed_checks += [f"{check} of {name}" for check in sorted(before.checks - set(checks))]
        for column in verdict.policy.columns:
            earlier, passes = before.cell_for(column), verdict.cases[name][column.name].status.passes
            if column.required and earlier and earlier.status.passes != passes:
                (changes.fixed if passes else changes.newly_failing).append(f"{name} on {column.name}")

    for hardware, workloads in sorted(baseline.benchmarks.items()):
        for workload, earlier_ratios in sorted(workloads.items()):
            ratios = verdict.results.benchmarks.get(hardware, {}).get(workload, {})
            if not ratios:
                changes.not_compared.append(f"{workload} on {hardware}")
            for ratio in sorted(ratios.keys() & earlier_ratios.keys()):
                old, new = earlier_ratios[ratio], ratios[ratio]
                if new < old * (1 - verdict.policy.max_slowdown):
                    changes.slower.append(f"{workload} on {hardware}: {ratio} fell from {old:.3g} to {new:.3g}")
    return changes
