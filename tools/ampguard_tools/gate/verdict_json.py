"""Writes verdict.json. docs/suite/results.md describes the format, and baseline.py reads it."""

import json
from typing import Any

from .baseline import VERDICT_FORMAT
from .cells import Cell
from .status import Status
from .verdict import CHANGES, Row, Verdict

ALWAYS_LISTED = ("newly_failing", "fixed", "added", "removed", "slower", "not_compared")


def _scenario(cell: Cell) -> dict[str, Any]:
    optional: dict[str, Any] = {"reason": cell.reason, "quarantined": cell.quarantined}
    if cell.record and cell.status >= Status.ACCEPTED:
        optional |= {"cause": cell.record.scenario.cause.id, "accepted": cell.record.scenario.accepted}
    return {"status": str(cell.status)} | {key: value for key, value in optional.items() if value}


def _cell(cell: Cell) -> dict[str, Any]:
    scenarios = {name: _scenario(each) for name, each in cell.scenarios.items()}
    optional = {"quarantined": cell.quarantined, "open_checks": cell.open_checks, "scenarios": scenarios}
    always = {"status": str(cell.status), "check": cell.check, "reason": cell.reason}
    return always | {key: value for key, value in optional.items() if value}


def _rows(rows: dict[str, Row]) -> dict[str, Any]:
    return {name: {column: _cell(row[column]) for column in sorted(row)} for name, row in rows.items() if row}


def _idle_checks(verdict: Verdict) -> dict[str, dict[str, list[str]]]:
    required = verdict.policy.required
    rows = {
        name: {column: cell.idle_checks for column, cell in row.items() if column in required and cell.idle_checks}
        for name, row in verdict.rows.items()
    }
    return {name: row for name, row in rows.items() if row}


def verdict_json(verdict: Verdict) -> str:
    policy, results, occasion = verdict.policy, verdict.results, verdict.occasion
    file: dict[str, Any] = {
        "format": VERDICT_FORMAT,
        "verdict": "pass" if verdict.passed else "block",
        "required": policy.required,
        "cases_alone": verdict.cases_alone,
        "repeat": policy.repeat,
        "allow_open": policy.allow_open,
        "date": occasion.date,
        "commit": occasion.checkout.commit,
        "sources": verdict.tree.sources,
        "causes": [{"title": each.title, "detail": each.detail, "count": len(each.blockers)} for each in verdict.causes],
        "blockers": [{"subject": each.subject, "reason": each.reason, "rerun": each.rerun} for each in verdict.blockers],
        "quarantine": [
            vars(entry) | {"until": str(entry.until), "state": standing.state, "since": str(standing.since)}
            for entry, standing in verdict.quarantine.items()
        ],
        "environments": [each.facts | {"backends": backends} for each, backends in results.setups().items()],
        "cases": _rows(verdict.cases),
        "tests": _rows(verdict.tests),
        "checks": {name: results.subjects[name].checks for name in verdict.cases},
        "test_names": {name: results.subjects[name].checks for name in verdict.tests},
        "idle_checks": _idle_checks(verdict),
        "benchmarks": results.benchmarks,
        "files": dict(sorted(verdict.tree.ours.files.items())),
    }
    if verdict.loops:
        file["loops"] = _rows(verdict.loops)
    if verdict.tree.own:
        files = dict(sorted(verdict.tree.own.files.items()))
        file["project"] = {"commit": occasion.project.commit, "sources": verdict.tree.own_sources, "files": files}
    if policy.is_fleet:
        file["fleet"] = {
            column.name: {"backend": column.backend, "gpu": column.gpu, "libtorch": column.libtorch}
            for column in policy.columns
        }
    if verdict.accepted:
        file["accepted"] = [
            {"name": each.accepted_as, "subject": each.subject, "reason": each.reason} for each in verdict.accepted
        ]
    if verdict.baseline:
        file["differences"] = [each._asdict() for each in verdict.differences]
        file["changes"] = {kind: texts for kind in CHANGES if (texts := verdict.changes_of(kind)) or kind in ALWAYS_LISTED}
        if not verdict.passed:
            file["baseline"] = verdict.baseline.json
    return json.dumps(file, indent=2, ensure_ascii=False) + "\n"
