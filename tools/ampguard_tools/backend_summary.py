"""Counts the tests of one `bazel test` by back end. tools/bazel calls it with that command's file of build events.

Bazel says PASSED for a program whose `cuda` tests were skipped. Each program therefore ends its log with a line for each
test (kernels/testing/backends.cc), whose fields are "tally", the back end, the outcome, and why the test was not run.
"""

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote, urlsplit

from .commands import exit_with

BACKENDS = ("cpu", "emulated", "simulated", "cuda")


def logs_named_in(events: Path) -> set[Path]:
    # An interrupted Bazel may have left half of its last line.
    lines = events.read_bytes().split(b"\n")[:-1]
    outputs = (output for line in lines for output in json.loads(line).get("testResult", {}).get("testActionOutput", []))
    addresses = (urlsplit(output.get("uri", "")) for output in outputs if output["name"] == "test.log")
    return {Path(unquote(address.path)) for address in addresses if address.scheme == "file"}


def summary_of(logs: Iterable[Path]) -> list[str]:
    counts: Counter[tuple[str, str]] = Counter()
    obstacles: dict[str, str] = {}
    for log in sorted(logs):
        for line in log.read_text(encoding="utf-8", errors="replace").splitlines():
            match line.split("\t"):
                case ["tally", backend, outcome, *obstacle]:
                    counts[backend, outcome] += 1
                    obstacles |= {backend: obstacle[0]} if obstacle else {}
    lines = []
    for backend in BACKENDS:
        labels = {"passed": "passed", "failed": "FAILED", "not run": f"NOT RUN: {obstacles.get(backend)}"}
        if parts := [f"{counts[backend, outcome]} {label}" for outcome, label in labels.items() if counts[backend, outcome]]:
            lines.append(f"{backend:<9} {', '.join(parts)}")
    return lines


def main(arguments: list[str]) -> None:
    for line in summary_of(logs_named_in(Path(arguments[0]))):
        print(line)


if __name__ == "__main__":
    exit_with(main)
