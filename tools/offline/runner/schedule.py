"""The order of the work. A runner may be taken away after one command, so what says most about a GPU comes first."""

import asyncio
import math
import os
import re
import resource
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path

from .processes import Deadline, OutOfTime, run
from .project import NOT_BUILT, Project, Test
from .results import Results

FOUNDING_CASES = (
    "overflow/mse_lstm_inf",
    "precision/fp16_unscale_rejected",
    "averaging/swa_no_inf_checks",
    "skipping/none_loss_under_amp",
    "replicas/rnn_zero_grads",
)
# This is the limit of --config=gpu too, and .bazelrc gives the reason.
TESTS_ON_ONE_GPU = 4
SECONDS_BETWEEN_PACKS = 15
TOO_LONG = "It does not fit the time limit even with a whole call; raise --minutes."


def is_evidence(test: Test) -> bool:
    if test.program in FOUNDING_CASES:
        return test.backend in ("cuda", NOT_BUILT)
    return test.step in ("sanitizer", "bench") or test.name.startswith("kernels/")


async def together(*work: Awaitable[None]) -> None:
    """Lets each piece end its own programs before an exception goes on."""
    for outcome in await asyncio.gather(*work, return_exceptions=True):
        if outcome is not None:
            raise outcome


class Schedule:
    def __init__(self, project: Project, results: Results, steps: list[str], deadline: Deadline, has_gpu: bool) -> None:
        self.project = project
        self.results = results
        self.steps = steps
        self.deadline = deadline
        self.has_gpu = has_gpu
        self.started = self.packed = time.monotonic()
        self.built_at_start = project.count_built()
        self.has_recorded = False
        self.cut_off: list[Test] = []

    def has_advanced(self) -> bool:
        """If a call runs out of time before it has finished anything, so would the next."""
        return self.has_recorded or self.project.count_built() > self.built_at_start

    def say(self, text: str) -> None:
        print(f"[{time.monotonic() - self.started:4.0f} s] {text}", flush=True)

    def pack(self) -> None:
        self.results.pack()
        self.packed = time.monotonic()

    def pending(self, wanted: Callable[[Test], bool]) -> list[Test]:
        tests = (test for test in self.project.tests() if test.step in self.steps and wanted(test))
        unfinished = (test for test in tests if not self.results.has_finished(test.step, test.name))
        return sorted(unfinished, key=lambda test: (not test.needs_gpu, test.step != "cases"))

    async def compile(self, targets: Iterable[str]) -> bool:
        if not (targets := list(dict.fromkeys(targets))):
            return True
        log = self.results.log("build")
        self.say(f"compiling; the log is {log}")
        return await self.project.compile(targets, log, self.deadline)

    async def failure_of(self, test: Test, output: Path) -> str:
        """Uses CTest's words, which the gate knows."""
        (self.results.folder / f"{test.name}.xml").unlink(missing_ok=True)
        if not self.project.is_built(test):
            return "it could not be built; see build.log"
        status = await run(
            test.command,
            output,
            self.deadline,
            timeout=test.properties.get("TIMEOUT") or math.inf,
            folder=test.properties.get("WORKING_DIRECTORY"),
            environment=dict(setting.split("=", 1) for setting in test.properties.get("ENVIRONMENT", [])),
        )
        if status != 0:
            return "Timeout" if status is None else "Exception" if status < 0 else "Failed"
        was_skipped = re.search(b"^not run: ", output.read_bytes(), re.MULTILINE)
        is_required = test.backend == "cuda" and os.environ["AMPGUARD_REQUIRE_CUDA"] != "0"
        return "it was skipped, but CUDA is required" if was_skipped and is_required else ""

    async def run_test(self, test: Test) -> None:
        if test.step in ("sanitizer", "bench") and not self.has_gpu and self.project.is_built(test):
            self.say(f"NOT RUN {test.name}: there is no GPU")
            return
        with tempfile.NamedTemporaryFile() as output:
            try:
                failure = await self.failure_of(test, Path(output.name))
            except OutOfTime:
                self.cut_off.append(test)
                raise
            with self.results.log(test.step).open("ab") as log:
                log.write(f"== {test.name}: {failure or 'passed'}\n".encode())
                log.write(output.read() if failure or test.step in ("sanitizer", "bench") else b"")
        self.results.record(test.step, test.name, failure)
        self.has_recorded = True
        self.say(f"FAILED  {test.name}: {failure}" if failure else f"ended   {test.name}")
        if time.monotonic() - self.packed > SECONDS_BETWEEN_PACKS:
            self.pack()

    async def run_tests(self, tests: list[Test]) -> None:
        queue = iter(tests)

        async def work() -> None:
            for test in queue:
                if self.deadline.has_passed():
                    raise OutOfTime
                await self.run_test(test)

        workers = min(TESTS_ON_ONE_GPU, math.ceil(len(os.sched_getaffinity(0)) / 4))
        await together(*(work() for _ in range(workers)))
        self.pack()

    async def sanitize(self, evidence: list[Test]) -> None:
        await self.run_tests([test for test in evidence if test.step == "sanitizer"])
        self.say("the first part is packed")

    async def compile_the_rest(self, targets: list[str]) -> None:
        if "build" not in self.steps or self.results.has_finished("build", "build"):
            await self.compile(targets)
            return
        self.results.record("build", "build", "" if await self.compile(["all"]) else "it failed; see build.log")
        self.has_recorded = True

    async def run_all(self) -> None:
        await self.compile(test.target for test in self.pending(is_evidence))
        evidence = self.pending(is_evidence)
        await self.run_tests([test for test in evidence if test.step in ("tests", "cases")])
        # The benchmark has the machine to itself. Nobody can foresee the sanitizer's time, so it comes after that.
        await self.run_tests([test for test in evidence if test.step == "bench"])
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        self.say(f"this call has taken {used.ru_utime + used.ru_stime:.0f} processor seconds up to the sanitizer")
        targets = [test.target for test in self.pending(lambda test: not is_evidence(test))]
        await together(self.sanitize(evidence), self.compile_the_rest(targets))
        await self.run_tests(self.pending(lambda test: not is_evidence(test)))
        known = {test.step for test in self.project.tests()} | ({"build"} if self.has_gpu else {"build", "sanitizer"})
        for step in set(self.steps) - known:
            cause = "compute-sanitizer is not on PATH" if step == "sanitizer" else f"there are no tests for {step}"
            self.results.record(step, step, cause)

    def give_up_on_what_was_cut_off(self) -> bool:
        """Returns whether the next call has anything to go on with, which it has not if the build was cut off."""
        for test in self.cut_off:
            for ending in ("xml", "json"):
                (self.results.folder / f"{test.name}.{ending}").unlink(missing_ok=True)
            self.results.record(test.step, test.name, "Timeout", TOO_LONG)
        return bool(self.cut_off)
