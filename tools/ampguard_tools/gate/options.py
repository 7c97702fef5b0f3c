"""The command line of tools/gate."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .status import BACKENDS
from .text import printable


class _Once(argparse.Action):
    """Refuses a second value, which would silently take the place of a baseline or of a stricter setting."""

    given = False

    def __call__(
        self, parser: argparse.ArgumentParser, options: argparse.Namespace, value: Any, option_string: str | None = None
    ) -> None:
        if self.given:
            raise argparse.ArgumentError(self, "it is given twice")
        self.given = True
        setattr(options, self.dest, value)


def _name(text: str) -> str:
    # A variable that was never set leaves an empty value in a script, and Path("") is the current folder.
    if not text:
        raise argparse.ArgumentTypeError("it is given an empty value")
    return text


def _path(text: str) -> Path:
    return Path(_name(text))


def _backends(text: str) -> list[str]:
    for name in text.split(","):
        if name not in BACKENDS:
            raise argparse.ArgumentTypeError(f"'{name}' is none of {', '.join(BACKENDS)}")
    return text.split(",")


def _between(low: float, high: float, kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f"{text} is not between {low} and {high}")
        return kind(text)

    return number


def parse_options(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="tools/gate",
        description="Builds and runs the cases and tests, uncached, and says whether this tree can be released.",
        epilog="Exit status: 0 to release, 1 to block, 2 for wrong usage or unreadable input.",
        # tools/gate withdraws the last verdict from the folder after --out, and would not know an abbreviation.
        allow_abbrev=False,
    )
    one_path: dict[str, Any] = {"action": _Once, "type": _path}
    paths: dict[str, Any] = {"action": "extend", "nargs": "+", "type": _path, "default": []}
    add, add_exclusive = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("--out", **one_path, required=True, help="folder for verdict.json, junit.xml, summary.md and report.html")
    add_exclusive(
        "--require",
        action="extend",
        nargs="+",
        type=_backends,
        metavar="BACKENDS",
        help=f"back ends on which every case must pass, from {','.join(BACKENDS)} (default: cuda)",
    )
    add_exclusive("--fleet", **one_path, help="a file of the environments that a release needs, and of its quarantine")
    add("--project", **one_path, help="a project whose own cases are judged together with ampguard's")
    add("--results", **paths, help="judge these folders or archives of results, and run nothing")
    add("--baseline", **one_path, help="an earlier verdict.json to compare with")
    add(
        "--accept",
        action="extend",
        nargs="+",
        type=lambda text: printable(_name(text)),
        default=[],
        metavar="NAME",
        help="accept a change that the gate has named, such as a golden run that was recorded anew",
    )
    add("--history", **paths, help="earlier verdict.json files, for each case's history in the report")
    add(
        "--repeat",
        action=_Once,
        type=_between(1, 1000, int),
        default=1,
        help="runs that each check needs; mixed results are flaky (default: 1)",
    )
    add("--allow-open", action="store_true", help="let known bugs that have no fix yet pass")
    add(
        "--max-slowdown",
        action=_Once,
        type=_between(0, 1, float),
        default=0.1,
        help="share by which a benchmark ratio may fall (default: 0.1)",
    )
    options = parser.parse_args(arguments)
    options.require = [name for names in options.require or [["cuda"]] for name in names]
    return options
