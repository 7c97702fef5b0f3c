"""Finds the first release of LibTorch, or the first commit of ampguard, at which a case fails.

  tools/bisect FAMILY/NAME --releases 2.10..2.16    the working tree, on those releases from PyPI
  tools/bisect FAMILY/NAME --commits GOOD..BAD      those commits, in a clone; BAD is HEAD if you leave it out

Both ends are tried first. A release or commit at which the case does not build is skipped.
The exit status is 0 if one is found, 1 if the ends are not as you said or skips leave several, and 2 after an error.
docs/suite/versions.md says more.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from ..commands import ROOT, CannotRun, CheckFailed, exit_with, parser_for, scratch_folder
from ..gate.text import printable
from .builder import Builder, say, separate_builder
from .history import Clone, commits_named
from .options import add_shared_options, workspace_for
from .outcomes import NO_RESULT, NOT_BUILT, NOT_RUN, Outcome
from .releases import Release, one_release, releases_named
from .summaries import Summaries
from .table import start_of
from .workspace import Workspace

# A point is a release or a commit.
Point = TypeVar("Point", Release, str)


def _judged(outcomes: list[Outcome]) -> tuple[str, str]:
    """Returns the word for `git bisect`, and an account for people."""
    red = [outcome for outcome in outcomes if outcome.is_red]
    if not red:
        return "good", "passes"
    failed = [outcome for outcome in red if outcome.status not in (NOT_BUILT, NOT_RUN, NO_RESULT)]
    _, check, backend, status, reason = (failed or red)[0]
    account = " ".join(filter(None, [check, backend and f"on {backend}"]))
    account = f"{account}{': ' if account else ''}{status}: {start_of(reason)}"
    return ("bad", f"fails ({account})") if failed else ("skip", f"is skipped ({account})")


class Trials(Generic[Point]):
    """Runs the case at one point after another, and prints what became of it."""

    def __init__(self, case: str, run: Callable[[Point], list[Outcome]], title: Callable[[Point], str]) -> None:
        self.case = case
        self.run: Callable[[Point], list[Outcome]] = run
        self.title: Callable[[Point], str] = title
        self.words: dict[Point, str] = {}

    def try_at(self, point: Point) -> str:
        self.words[point], account = _judged(self.run(point))
        print(printable(f"{self.title(point)}: {account}"), flush=True)
        return self.words[point]

    def fault_of_ends(self, good: Point, bad: Point) -> str:
        for point, wanted, verb in ((bad, "bad", "fail"), (good, "good", "pass")):
            if (word := self.try_at(point)) != wanted:
                found = {"good": "passes", "bad": "fails", "skip": "cannot be tried"}[word]
                return printable(f"{self.case} has to {verb} at the {wanted} end, and it {found} at {self.title(point)}")
        return ""

    def conclude(self, suspects: list[Point]) -> str:
        titles: list[str] = [printable(self.title(point)) for point in suspects]
        if len(titles) > 1:
            return "\n  ".join([f"because of the skips, {self.case} may first fail at any of these:", *titles])
        print(f"{self.case} first fails at {titles[0]}", flush=True)
        return ""


def _among_releases(case: str, releases: list[Release], summaries: Summaries, cuda: bool) -> str:
    trials = Trials[Release](case, lambda release: summaries.outcomes([case], release, cuda), "LibTorch {}".format)
    if fault := trials.fault_of_ends(releases[0], releases[-1]):
        return fault
    suspects = releases[1:]
    while untried := [release for release in suspects if release not in trials.words]:
        middle = untried[len(untried) // 2]
        if (word := trials.try_at(middle)) != "skip":
            suspects = [release for release in suspects if (release <= middle) == (word == "bad")]
    return trials.conclude(suspects)


def _among_commits(
    case: str, ends: tuple[str, str], release: Release | None, clone: Clone, builder: Builder, options: argparse.Namespace
) -> str:
    def run(commit: str) -> list[Outcome]:
        clone.check_out(commit)
        borrows = options.current_case or not clone.has_case(case)
        say(printable(f"trying {clone.title(commit)}{', with the case of the working tree' if borrows else ''}"))
        if borrows:
            clone.copy_case(case)
        if not (clone.folder / "tools/bazel").exists():
            return [Outcome(case, "", "", NOT_BUILT, "This commit has no tools/bazel.")]
        builds = (False, True) if options.cuda else (False,)
        return [each for cuda in builds for each in builder.test(Workspace(clone.folder), [case], release, cuda)[case]]

    trials = Trials[str](case, run, clone.title)
    if fault := trials.fault_of_ends(*ends):
        return fault
    clone.start(*ends)
    # When git has nothing left to try, it stays at the commit that was tried last.
    while (commit := clone.next_commit()) not in trials.words:
        clone.mark(commit, trials.try_at(commit))
    suspects = clone.suspects()
    if not (fault := trials.conclude(suspects)) and not options.current_case and clone.changes_case(suspects[0], case):
        print("That commit changes the case itself. With --current-case, every commit gets the same case.")
    return fault


def main(arguments: list[str], root: Path = ROOT) -> None:
    parser = parser_for("tools/bisect", __doc__)
    parser.add_argument("case", metavar="FAMILY/NAME")
    among = parser.add_mutually_exclusive_group(required=True)
    among.add_argument("--releases", metavar="LIST", help="a range or a list, whose oldest passes and whose newest fails")
    among.add_argument("--commits", metavar="GOOD..BAD", help="a commit that passes, and a later one that fails")
    parser.add_argument("--libtorch", metavar="RELEASE", help="with --commits, use this release and not each commit's own")
    parser.add_argument("--current-case", action="store_true", help="with --commits, give each the working tree's case")
    add_shared_options(parser)
    options = parser.parse_args(arguments)
    workspace = workspace_for(options, root)
    if workspace.cases([options.case]) != [options.case]:
        raise CannotRun(f"{options.case} is a family; name one of its cases as FAMILY/NAME")

    if options.commits is None:
        if options.libtorch or options.current_case:
            raise CannotRun("--libtorch and --current-case go with --commits")
        if len(releases := releases_named(options.releases)) < 2:
            raise CannotRun("--releases needs two releases or more, as in 2.10..2.16")
        with separate_builder() as builder:
            fault = _among_releases(options.case, releases, Summaries(builder, workspace, options.fresh), options.cuda)
    else:
        if workspace.project:
            raise CannotRun("--commits takes only ampguard's cases; --project goes with --releases")
        ends = commits_named(root, options.commits)
        release = one_release(options.libtorch) if options.libtorch else None
        with separate_builder() as builder, scratch_folder() as folder:
            fault = _among_commits(options.case, ends, release, Clone(root, folder / "ampguard"), builder, options)
    # The fault is raised only here, because an exception inside would leave the output base behind.
    if fault:
        raise CheckFailed(fault)


if __name__ == "__main__":
    exit_with(main)
