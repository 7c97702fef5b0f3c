"""Builds and runs the cases and tests with Bazel, uncached.

All that the verdict rests on is left in one folder, so that judging that folder again gives the same verdict, also if
this run is killed. What happened is taken from Bazel's build events.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes, urlparse
from xml.etree.ElementTree import Element, SubElement, tostring

from .files import UNREADABLE, decode, parse_xml, read_file, require, write_file
from .policy import Policy
from .results import THE_BUILD
from .status import BACKENDS
from .text import one_line, printable
from .tree import TESTED_FOLDERS, Tree

EVENTS_FILE = "build_events.jsonl"
# Bazel exits with this status if it built everything and some tests failed.
TESTS_FAILED = 3


def run_suite(tree: Tree, policy: Policy, keep: Path) -> None:
    if tree.project:
        advice = "run its cases with CTest, and give --results"
        require(tree.project_uses_bazel, f"{tree.project} has no MODULE.bazel or WORKSPACE; {advice}")
    if keep.exists():
        # Only a folder that an earlier run made is cleared.
        require((keep / EVENTS_FILE).exists() or not any(keep.iterdir()), f"{keep} is in the way; choose another --out")
        if keep.is_symlink():
            keep.unlink()
        else:
            shutil.rmtree(keep)
    keep.mkdir()
    (keep / EVENTS_FILE).touch()
    _write_failure(keep / "unfinished.xml", THE_BUILD, "the gate was stopped before its run had ended")

    # The simulator takes the place of CUDA, so no build has both. A fleet's other back ends need the CPU's LibTorch too.
    without_cuda = ("cpu", "emulated", "simulated") if policy.is_fleet else ("simulated",)
    apart = [backend for backend in policy.backends if backend in without_cuda and "cuda" in policy.backends]
    builds = {keep / "without_cuda": apart, keep: [backend for backend in policy.backends if backend not in apart]}
    for folder, backends in builds.items():
        if not backends:
            continue
        command = [str(tree.root.absolute() / "tools/bazel"), "test", *_flags(backends, policy.repeat), "//cases/..."]
        _run_build([*command, *(f"//{tested}/..." for tested in TESTED_FOLDERS)], tree.root, folder)
        if tree.project:
            _run_build(command, tree.project, folder / "project")
    (keep / "unfinished.xml").unlink()


def _flags(backends: list[str], repeat: int) -> list[str]:
    return [
        "--keep_going",
        "--nocache_test_results",
        "--flaky_test_attempts=1",
        f"--runs_per_test=//cases:.*@{repeat}",
        # The filter says what to leave out, so that tests with no back end run too. That can leave a program with none.
        "--test_filter=-" + ":".join(f"*/{backend}" for backend in BACKENDS if backend not in backends),
        "--test_arg=--gtest_fail_if_no_test_selected=0",
        *(["--config=gpu"] if "cuda" in backends else []),
    ]


def _run_build(command: list[str], workspace: Path, keep: Path) -> None:
    keep.mkdir(parents=True, exist_ok=True)
    (keep / EVENTS_FILE).touch()
    command = [*command, f"--build_event_json_file={keep / EVENTS_FILE}"]
    last_line = ""
    with (
        (keep / "build.log").open("wb", buffering=0) as log,
        subprocess.Popen(command, cwd=workspace, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as bazel,
    ):
        for line in bazel.stdout or ():
            log.write(line)
            last_line = decode(line)
            print(last_line, end="", file=sys.stderr)

    # A Bazel that was killed may have left half of its last line.
    events = [json.loads(line) for line in decode((keep / EVENTS_FILE).read_bytes()).split("\n")[:-1]]
    for event in events:
        if "testResult" in event:
            _collect(event["id"]["testResult"], event["testResult"], keep)
    if bazel.returncode not in (0, TESTS_FAILED):
        # With no events, Bazel has not started, and the last line is the complaint of tools/bazel.
        why = one_line(_first_error(events) if events else last_line)
        _write_failure(keep / "build.xml", THE_BUILD, f"Bazel exited with {bazel.returncode}. {why}")


def _path_of(file: dict[str, str]) -> Path:
    return Path(os.fsdecode(unquote_to_bytes(urlparse(file.get("uri", "")).path)))


def _first_error(events: list[dict[str, Any]]) -> str:
    """Returns what the first failed command printed, without its colours, or else Bazel's own account."""
    for action in (event["action"] for event in events if "action" in event):
        printed = _path_of(action.get("stderr", {}))
        if not action.get("success") and printed.is_file():
            return re.sub("\x1b\\[[0-9;]*[mK]", "", decode(printed.read_bytes()))
    accounts = [event.get("aborted", {}).get("description") for event in events]
    for kind in ("action", "completed", "finished"):
        accounts += [event.get(kind, {}).get("failureDetail", {}).get("message") for event in events]
    return next(filter(None, accounts), "See build.log.")


def _collect(identity: dict[str, Any], result: dict[str, Any], keep: Path) -> None:
    """Copies only the files that this run's event names, because bazel-testlogs also holds those of earlier runs."""
    test = identity["label"].partition("//")[2].replace(":", "/")
    folder = keep / test / f"run_{identity['run']}" / f"shard_{identity.get('shard', 1)}"
    folder.mkdir(parents=True, exist_ok=True)
    for file in map(_path_of, result.get("testActionOutput", [])):
        if file.name in ("test.xml", "test.log"):
            shutil.copyfile(file, folder / file.name)
    if result.get("status") == "TIMEOUT":
        _write_failure(folder / "ending.xml", test, "Timed out")
    elif result.get("status") != "PASSED" and not _holds_a_failure(folder / "test.xml"):
        _write_failure(folder / "ending.xml", test, "it ended badly, and no check says why")


def _holds_a_failure(file: Path) -> bool:
    try:
        return parse_xml(read_file(file)).find(".//testcase/failure") is not None
    except UNREADABLE:
        return False


def _write_failure(file: Path, test: str, message: str) -> None:
    suite = Element("testsuite")
    SubElement(SubElement(suite, "testcase", name=test), "error", message=printable(message))
    write_file(file, tostring(suite, encoding="unicode"))
