"""Parses one file of results: GoogleTest's XML, the JUnit of Bazel or CTest, or the benchmark's JSON.

A file that is malformed, too old or from other sources raises an error, and adds nothing to the results.
"""

import contextlib
import os
import re
from datetime import UTC, datetime, timedelta
from itertools import accumulate
from pathlib import Path
from xml.etree.ElementTree import Element

import msgspec

from .files import decode, parse_json, parse_xml, require
from .records import (
    RECORD_FORMAT,
    CheckRecord,
    Date,
    HarnessRecord,
    ProgramRecord,
    Record,
    ScenarioCause,
    ScenarioRecord,
    convert,
)
from .results import RATIOS, Crash, Outcome, Results, Trouble
from .status import BACKENDS, CUDA_BACKENDS, HOST, SCENARIO_STATUSES, Status
from .text import printable
from .tree import Kind, Tree

BENCHMARK_FORMAT = 1
# The gate gives its junit.xml this name, so that it can pass over an earlier verdict's among the results.
OWN_JUNIT = "ampguard gate"
# JUnit has no field for a timeout, so CTest and Bazel give a fixed message. Bazel ends a test with SIGALRM, or 128 + 14.
TIMEOUT_MESSAGES = ("Timeout", "Timed out", "exited with error code 142")
# A driver or a machine changes under results that no digest would refuse.
OLDEST_RESULT = timedelta(days=30)
# A runner whose clock is set to its local time is less than a day ahead.
CLOCK_ERROR = timedelta(days=1)
MAX_MESSAGE = 1000
MAX_SUBJECT_DEPTH = 8
OUTSIDE_THE_SCENARIO = ScenarioCause(0, "failed_test", "The test failed outside its scenario.", "Read the test's log.")


def failure_of(test: Element) -> str | None:
    """Returns the message of a failed test, which may be empty, or None if the test has not failed."""
    failures = test.findall("failure") + test.findall("error")
    return printable(failures[0].get("message", "")) if failures else None


def _property(node: Element, name: str) -> str | None:
    found = node.find(f"properties/property[@name='{name}']")
    return None if found is None else found.get("value", "")


def _backend_and_check(test: str) -> tuple[str, str]:
    check, slash, backend = test.rpartition("/")
    return (backend, check) if slash and backend in BACKENDS else (HOST, test)


def _require_sources(found: str, wanted: str) -> None:
    require(
        found == wanted,
        f"it was built from other sources, pins or build files ({found[:12]}, and this tree is {wanted[:12]})",
    )


def _require_recent(date: datetime) -> None:
    age = datetime.now(UTC) - date
    require(age <= OLDEST_RESULT, f"it is from {date:%F}, and a result counts for {OLDEST_RESULT.days} days")
    require(-age <= CLOCK_ERROR, f"it is dated {date:%F}, which is in the future; set the clock of its runner")


def _subject_at_start(parts: list[str], tree: Tree) -> str | None:
    paths = accumulate(parts[:MAX_SUBJECT_DEPTH], lambda path, part: f"{path}/{part}")
    return next((path for path in paths if path in tree.subjects), None)


def _runner_of(file: Path, tree: Tree) -> Path:
    """Bazel and CTest both put a result under <runner>/<subject> or <runner>/cases/<subject>."""
    parts = [*file.parent.parts, file.stem]
    for start in reversed(range(len(parts))):
        if _subject_at_start(parts[start : start + MAX_SUBJECT_DEPTH], tree):
            above = Path(*parts[:start])
            return above.parent if above.name == "cases" else above
    return file.parent


class XmlFile:
    def __init__(self, tree: Tree, file: Path) -> None:
        self.tree = tree
        self.file = file
        self.runner = _runner_of(file, tree)
        self.log = next(filter(os.path.isfile, (file.with_suffix(".log"), file.with_name("test.log"))), None)
        # Each key is a subject, a back end and a check that the file declares.
        self.outcomes: dict[tuple[str, str, str], Outcome | None] = {}
        self.crashes: list[Crash] = []
        self.other_failures: list[Trouble] = []

    def read(self, root: Element) -> None:
        listing = _property(root, "ampguard_tests")
        program = None if listing is None else self._read_program(listing)
        for test in root.findall("testcase") + root.findall("testsuite/testcase"):
            if (record := _property(test, "ampguard")) is not None:
                json = parse_json(record)
                kind: type[HarnessRecord] = ScenarioRecord if isinstance(json, dict) and "scenario" in json else CheckRecord
                self._read_check(convert(json, RECORD_FORMAT, kind), failure_of(test))
            elif program:
                self._read_test(*program, test)
            elif (message := failure_of(test)) is not None:
                self._read_crash(test, message[:MAX_MESSAGE] or "it failed")

    def _add(self, name: str, backend: str, check: str, status: Status, reason: str, exception: str, record: Record) -> None:
        key = (name, backend, check)
        require(key in self.outcomes, f"check {check} is not one of its case's")
        require(self.outcomes[key] is None, f"it holds {check} on {backend} twice")
        if status.was_tried:
            require(backend != "cuda" or any(record.environment.gpus), "it claims a cuda run but names no GPU")
            require(backend != "simulated" or not record.environment.gpus, "it names a GPU for a simulated run")
        self.outcomes[key] = Outcome(
            kind=self.tree.subjects[name],
            backend=backend,
            check=check,
            status=status,
            reason=reason,
            exception=exception,
            environment=record.environment,
            build=record.build,
            process=record.process,
            runner=self.runner,
            log=self.log,
            record=record if isinstance(record, CheckRecord) else None,
            scenario_record=record if isinstance(record, ScenarioRecord) else None,
        )

    def _read_check(self, record: HarnessRecord, failure: str | None) -> None:
        _require_sources(record.sources, self.tree.sources)
        require(self.tree.project or not record.own_sources, "it is a case of another project; name that with --project")
        kind = self.tree.subjects.get(record.case)
        is_scenario = isinstance(record, ScenarioRecord)
        is_known = kind in (Kind.CASE, Kind.OWN_CASE) and is_scenario == (record.case in self.tree.loops)
        require(is_known, f"this tree has no {'loop' if is_scenario else 'case'} {record.case}")
        _require_sources(record.own_sources, self.tree.own_sources if kind == Kind.OWN_CASE else "")
        self.tree.require_current(record.case, record.files, record.own_files)
        _require_recent(record.date)
        require(record.backend in BACKENDS, f"there is no back end named {record.backend}")
        status, reason = Status.named(record.status), record.reason
        fits = status == Status.NOT_RUN or is_scenario == (status in SCENARIO_STATUSES)
        require(fits, f"a {'scenario' if is_scenario else 'check'} cannot have the status '{status}'")
        if record.backend in CUDA_BACKENDS:
            require(status != Status.DOES_NOT_APPLY, f"every check applies on {record.backend}")
        # An assertion outside the harness fails the test and leaves the record as it is.
        if failure is not None and status.as_expected:
            status, reason = Status.WRONG if is_scenario else Status.REGRESSED, failure
            if isinstance(record, ScenarioRecord):
                record.scenario.cause = OUTSIDE_THE_SCENARIO
        require(record.check in record.checks, f"check {record.check} is not one of its case's")
        for backend in BACKENDS:
            for check in record.checks:
                self.outcomes.setdefault((record.case, backend, check))
        self._add(record.case, record.backend, record.check, status, reason, record.exception, record)

    def _read_program(self, listing: str) -> tuple[str, ProgramRecord]:
        record = convert(parse_json(listing), RECORD_FORMAT, ProgramRecord)
        _require_sources(record.sources, self.tree.test_sources)
        _require_recent(record.date)
        programs = (name for name, kind in self.tree.subjects.items() if kind == Kind.TEST)
        # The compiler may have been given the file by a longer path.
        name = next((name for name in programs if f"/{record.file}".endswith(f"/{name}.cc")), "")
        require(name, f"this tree has no tests in {record.file}")
        for test in record.tests:
            self.outcomes.setdefault((name, *_backend_and_check(test)))
        return name, record

    def _read_test(self, name: str, record: ProgramRecord, test: Element) -> None:
        full_name = printable(f"{test.get('classname', '')}.{test.get('name', '')}")
        backend, check = _backend_and_check(full_name)
        status, reason = Status.VERIFIED, ""
        if (failure := failure_of(test)) is not None:
            status, reason = Status.REGRESSED, failure
        elif test.get("status") == "notrun":
            status, reason = Status.NOT_RUN, "it is disabled"
        elif (skipped := test.find("skipped")) is not None:
            # A test that has run can have this property too, if it intercepts a skip in order to check it.
            obstacle = _property(test, "not_run")
            status = Status.DOES_NOT_APPLY if obstacle is None else Status.NOT_RUN
            reason = printable(skipped.get("message", "") if obstacle is None else obstacle)
        self._add(name, backend, check, status, reason, record.exceptions.get(full_name, ""), record)

    def _read_crash(self, test: Element, message: str) -> None:
        name = printable(".".join(dict.fromkeys(filter(None, (test.get("classname"), test.get("name"))))))
        # Bazel calls the second of two shards <test>_shard_2/2.
        path = re.sub(r"^cases/|_shard_\d{1,3}/\d{1,3}$", "", name)
        if subject := _subject_at_start(re.split("[/ ]", path, maxsplit=MAX_SUBJECT_DEPTH), self.tree):
            # What follows the subject is CTest's back end, or Bazel's number of the run.
            rest = path[len(subject) + 1 :]
            status = Status.TIMED_OUT if message in TIMEOUT_MESSAGES else Status.CRASHED
            self.crashes.append(Crash(subject, rest if rest in BACKENDS else "", status, message, self.file, self.log))
        else:
            self.other_failures.append(Trouble(name[:MAX_MESSAGE], message, self.log))


def add_xml(results: Results, tree: Tree, file: Path, content: bytes) -> None:
    root = parse_xml(content)
    require(root.tag in ("testsuite", "testsuites"), "it is not a GoogleTest or JUnit file")
    if root.get("name") == OWN_JUNIT:
        return
    found = XmlFile(tree, file)
    found.read(root)
    for (name, backend, check), outcome in found.outcomes.items():
        results.subjects[name].outcomes.setdefault((backend, check), []).extend([outcome] if outcome else [])
    for crash in found.crashes:
        results.subjects[crash.subject].crashes.append(crash)
    results.other_failures += found.other_failures
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(root.get("time", 0))) < 1e7:
            results.seconds_in_tests += seconds


class _Benchmark(msgspec.Struct):
    sources: str
    hardware: str
    date: Date


def add_benchmark(results: Results, tree: Tree, content: bytes) -> None:
    """Of several figures for one ratio, the lowest counts, so that the order of the files does not matter."""
    json = parse_json(decode(content))
    benchmark = convert(json, BENCHMARK_FORMAT, _Benchmark)
    _require_sources(benchmark.sources, tree.sources)
    _require_recent(benchmark.date)
    figures = [
        (workload, ratio, msgspec.convert(values[ratio], float))
        for workload, values in json.items()
        for ratio in RATIOS
        if isinstance(values, dict) and ratio in values
    ]
    require(figures, "it holds no ratios")
    for workload, ratio, value in figures:
        ratios = results.benchmarks.setdefault(benchmark.hardware, {}).setdefault(workload, {})
        ratios[ratio] = min(value, ratios.get(ratio, value))
