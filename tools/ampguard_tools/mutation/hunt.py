"""Finds out which switched faults a set of GoogleTest programs catches.

Each program runs with all surviving faults on at once, and mostly passes. Only a test that fails is run again, on
halves of them, until single faults remain. So a fault counts as caught only if it fails a test alone. One that hides
behind another is taken for a survivor, which can only understate the tests' strength.
"""

import os
import re
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from ..commands import CannotRun

# `simulated` runs the kernels' source as `emulated` does.
LEFT_OUT = ["*/emulated", "*/cuda"]
LONGEST_TEST_SECONDS = 90.0


@dataclass(frozen=True)
class Program:
    path: Path
    folder: Path  # The program runs in this folder.


@dataclass(frozen=True)
class Outcome:
    passed: bool
    started: list[str]  # The last of these tests is the one that failed.
    reached: list[int]
    seconds: float


def run(program: Program, tests: str, faults: list[int], patience: float) -> Outcome:
    """Stops at the first failure. A test that prints nothing for `patience` seconds has failed."""
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        log, reached = Path(scratch) / "log", Path(scratch) / "reached"
        reached.touch()
        # torch_test in tools/build/rules.bzl explains the first two.
        settings = {"OMP_WAIT_POLICY": "passive", "UCX_MEM_EVENTS": "no", "TEST_TMPDIR": scratch, "TMPDIR": scratch}
        settings |= {"AMPGUARD_FAULTS": f" {' '.join(map(str, faults))} ", "AMPGUARD_REACHED": str(reached)}
        command = [str(program.path), "--gtest_fail_fast", f"--gtest_filter={tests}"]
        with (
            log.open("wb") as out,
            subprocess.Popen(command, cwd=program.folder, env=os.environ | settings, stdout=out, stderr=out) as process,
        ):
            # A fault can also make a test print for ever.
            while process.poll() is None and time.time() - log.stat().st_mtime < patience and log.stat().st_size < 1 << 24:
                time.sleep(0.02)
            process.kill()  # Its ranks end with it.
        # After a failure GoogleTest announces the remaining tests as well, and skips them.
        until_failure = log.read_text(errors="replace").split("\n[  FAILED  ] ")[0]
        started = re.findall(r"^\[ RUN      \] (\S+)", until_failure, re.MULTILINE)
        numbers = sorted(set(map(int, reached.read_text().split())))
    return Outcome(process.returncode == 0, started, numbers, time.monotonic() - began)


@dataclass
class Hunt:
    count: int
    caught_by: dict[int, str] = field(default_factory=dict)
    reached: set[int] = field(default_factory=set)

    def alive(self, faults: list[int]) -> list[int]:
        return [fault for fault in faults if fault not in self.caught_by]

    def blame(self, program: Program, test: str, faults: list[int], failure: Outcome, patience: float) -> None:
        """`test` has failed with `faults` on."""
        half = len(failure.reached) // 2
        groups = [failure.reached[:half], failure.reached[half:]] if half else []
        if failure.reached:
            groups.append([fault for fault in faults if fault not in failure.reached])
        if len(failure.reached) == 1:
            self.caught_by.setdefault(failure.reached[0], test)
        for group in groups:
            if (on := self.alive(group)) and not (outcome := run(program, test, on, patience)).passed:
                self.blame(program, test, on, outcome, patience)

    def through(self, program: Program) -> None:
        done = list(LEFT_OUT)
        while on := self.alive(list(range(self.count))):
            outcome = run(program, "-" + ":".join(done), on, LONGEST_TEST_SECONDS)
            self.reached.update(outcome.reached)
            if outcome.passed:
                return
            if not outcome.started:
                raise CannotRun(f"{program.path.name} fails before its first test")
            done += outcome.started
            test = outcome.started[-1]
            clean = run(program, test, [], 10 * LONGEST_TEST_SECONDS)
            if not clean.passed:
                raise CannotRun(f"{test} fails with no fault on")
            patience = 5 + 4 * clean.seconds
            if len(outcome.reached) == 1:  # Perhaps only an earlier test has reached that fault.
                outcome = run(program, test, on, patience)
            if not outcome.passed:
                self.blame(program, test, on, outcome, patience)

    def through_all(self, programs: list[Program]) -> None:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(self.through, programs))
