"""Runs the gate from its options to its reports. tools/gate has already withdrawn the last verdict from --out."""

import os
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

from .baseline import parse_baseline, parse_verdict
from .bazel import run_suite
from .files import UNREADABLE, decode, read_file, write_file
from .git import checkout_of
from .gpu import gpu_obstacle
from .inputs import read_results
from .judge import judge
from .junit import junit_xml
from .options import parse_options
from .page import report_html
from .policy import parse_fleet, requiring
from .summary import summary_markdown, terminal_text
from .text import printable
from .tree import describe_tree
from .verdict import Occasion
from .verdict_json import verdict_json

# tools/gate keeps the last verdict under this name until there is a new one, as it may be the only copy of the baseline.
SET_ASIDE = "verdict.previous"

T = TypeVar("T")


def main(root: Path, arguments: list[str]) -> int:
    """Returns 0 to release, 1 to block, and 2 for unreadable input. Wrong usage exits with 2."""
    try:
        return _run(root, parse_options(arguments))
    except UNREADABLE as error:
        print(f"tools/gate: {printable(error)}", file=sys.stderr)
        return 2


def _read(role: str, path: Path, out: Path, parse: Callable[[str], T]) -> T:
    is_set_aside = os.path.realpath(path) == os.path.realpath(out / "verdict.json")
    try:
        return parse(decode(read_file(out / SET_ASIDE if is_set_aside else path)))
    except UNREADABLE as error:
        raise ValueError(f"the {role} {path} cannot be used: {error}") from error


def _run(root: Path, options: Namespace) -> int:
    began, start, out = datetime.now(UTC), time.monotonic(), options.out
    policy = _read("fleet", options.fleet, out, parse_fleet) if options.fleet else requiring(options.require)
    policy = replace(policy, repeat=options.repeat, allow_open=options.allow_open, max_slowdown=options.max_slowdown)
    policy.accepted = frozenset(options.accept)
    tree = describe_tree(root, options.project)
    baseline = _read("baseline", options.baseline, out, parse_baseline).following_moves(tree) if options.baseline else None
    history = [_read("earlier verdict", path, out, parse_verdict).following_moves(tree) for path in options.history]
    occasion = Occasion(began, ran_here=not options.results)

    out.mkdir(parents=True, exist_ok=True)
    places = options.results
    if occasion.ran_here and "cuda" in policy.backends:
        occasion.obstacle = gpu_obstacle()
    if occasion.ran_here and not occasion.obstacle:
        places = [out.absolute() / "results"]
        run_suite(tree, policy, places[0])
    results = read_results(tree, places)
    occasion.seconds = time.monotonic() - start
    # git is asked only now, because the results name data files that the tree alone does not.
    occasion.checkout = checkout_of(tree.ours)
    if tree.own:
        occasion.project = checkout_of(tree.own)

    verdict = judge(tree, policy, results, occasion, baseline and baseline.completed_from_git(tree))
    write_file(out / "report.html", report_html(verdict, history, out))
    write_file(out / "summary.md", summary_markdown(verdict))
    write_file(out / "junit.xml", junit_xml(verdict))
    write_file(out / "verdict.json", verdict_json(verdict))
    (out / SET_ASIDE).unlink(missing_ok=True)
    print(f"{terminal_text(verdict)}\nReport: {printable(out / 'report.html')}")
    return 2 if results.refused else 0 if verdict.passed else 1
