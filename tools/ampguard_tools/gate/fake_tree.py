"""A small tree with two cases, and results for it as the harness would write them, for the gate's tests."""

import contextlib
import hashlib
import io
import itertools
import json
import shlex
import shutil
import subprocess
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from string import ascii_lowercase
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

from .command import main
from .text import printable
from .tree import describe_tree

REPOSITORY = Path(__file__).resolve().parents[3]
# The files in this folder stand for those that users have stored, so they are never written again.
TESTDATA = Path(__file__).with_name("testdata")
FORMAT = 3

LOOP_SOURCE = '#include "harness/adapter.h"\nAMPGUARD_LOOP(adapter) {}\n'

Json = dict[str, Any]


def environment(backend: str = "cpu", **changes: Any) -> Json:
    gpus = ["A made-up GPU"] if backend == "cuda" else []
    compiler = {"compiler": "clang 20.1.8", "flags": "-std=c++20 -fPIC"}
    return {"libtorch": "2.14.1", "cuda": "", "cudnn": "", "driver": "", "gpus": gpus} | compiler | changes


def build(*options: str, system: str = "bazel", variables: tuple[str, ...] = ()) -> Json:
    return {"system": system, "variables": variables, "options": options}


def days_from_now(days: float) -> str:
    return f"{datetime.now(UTC) + timedelta(days=days):%FT%TZ}"


def arm(steps: list[Any] | None = None) -> Json:
    steps = steps or [[2.5, 1024, True, None], ["nan", 1024, False, None], [None, 512, False, None]]
    return {"steps": steps, "launches": {"measure": 3}, "error": "", "violations": []}


def scenario(cause: str = "short_window", order: int = 15, accepted: str = "") -> Json:
    described = {"id": cause, "order": order, "title": f"It has {cause}.", "fix": f"Mend {cause}."}
    return {"case": "one/first", "given": "It got five batches.", "accepted": accepted, "cause": described}


def failed_process(name: str, message: str) -> str:
    """Returns what CTest writes of a process that failed."""
    return f'<testsuite><testcase name="{name}"><failure message="{message}"/></testcase></testsuite>'


def _add_property(node: Element, name: str, value: Json) -> None:
    SubElement(SubElement(node, "properties"), "property", name=name, value=json.dumps(value))


class FakeTree:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.output = ""
        self._processes = map(str, itertools.count())
        for folder in ("kernels", "simulator", "lib", "harness"):
            self.write(f"{folder}/a.cc")
        for file in ("lib/amp/BUILD", "cases/shared/BUILD", "cases/shared/models.cc", "cases/one/first.cc"):
            self.write(file)
        for script in ("tools/gate", "tools/build/source_digest"):
            self.write_script(script, (REPOSITORY / script).read_text())
        self.write_script("tools/bazel", '#!/bin/sh\nexec ./fake_bazel "$@"\n')
        # gate() lets the real tools/gate prepare --out, and then runs the Python part in this process.
        self.write_script("tools/env/python", "#!/bin/sh\n")
        self.add("cases/two/second.cc")

    def write(self, path: str, content: str | bytes = "") -> None:
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_bytes(content.encode() if isinstance(content, str) else content)

    def write_script(self, path: str, content: str) -> None:
        self.write(path, content)
        (self.root / path).chmod(0o700)

    def read(self, path: str) -> str:
        return (self.root / path).read_text()

    def remove(self, *paths: str) -> None:
        for path in (self.root / path for path in paths):
            (shutil.rmtree if path.is_dir() else Path.unlink)(path)

    def shell(self, command: str) -> None:
        subprocess.run(command, shell=True, cwd=self.root, check=True)

    def add(self, *sources: str) -> None:
        """Adds empty source files, and takes the digests that later results will carry."""
        for source in sources:
            self.write(source)
        self.described = describe_tree(self.root)

    def files(self, *patterns: str, under: str = ".") -> dict[str, str]:
        folder = self.root / under
        found = (file for pattern in patterns for file in folder.glob(pattern))
        return {printable(file.relative_to(folder)): hashlib.sha256(file.read_bytes()).hexdigest() for file in found}

    def of_the_team(self, case: str) -> Json:
        """Returns the fields that make a record one of the project in team/."""
        own_sources = describe_tree(self.root, self.root / "team").own_sources
        return {"own_sources": own_sources, "files": {}, "own_files": self.files(f"cases/{case}.*", under="team")}

    def commit(self, subject: str = "Add all") -> None:
        self.write(".gitignore", "/results\n/out\n/baseline.json\n/user.bazelrc\n")
        identity = "-c user.name=a -c user.email=a@example.org -c commit.gpgsign=false"
        self.shell(f"git init -q && git add -A && git {identity} commit -qm {shlex.quote(subject)}")

    def record(self, case: str, backend: str = "cpu", status: str = "verified", /, **changes: Any) -> Json:
        return {
            "format": FORMAT,
            "date": days_from_now(0),
            "build": build(),
            "sources": self.described.sources,
            "own_sources": "",
            "files": self.files(f"cases/{case}.*", f"cases/{case.partition('/')[0]}/*.h"),
            "own_files": {},
            "case": case,
            "check": "a",
            "checks": ["a"],
            "backend": backend,
            "status": status,
            "reason": "because",
            "exception": "",
            "report": {"url": "https://example.org/1", "ticket": "", "symptom": "it broke", "cause": "a bug"},
            "is_golden_run": False,
            "evidence": "stock",
            "no_witness": "",
            "reported": arm(),
            "fixed": arm(),
            "parts_at": 0,
            "environment": environment("cpu" if status == "not run" else backend),
        } | changes

    def add_loop(self, name: str = "loops/ours") -> None:
        self.write(f"cases/{name}.cc", LOOP_SOURCE)
        self.add()

    def scenarios(self, *statuses: str, backend: str = "cpu", **changes: Any) -> list[Json]:
        """Returns a loop's records for the scenarios first.a, first.b and so on, one for each status."""
        names = [f"first.{letter}" for letter in ascii_lowercase[: len(statuses)]]
        reasons = {"right": "", "not offered": "needs kEma", "not run": "no GPU"}
        records = []
        for name, status in zip(names, statuses):
            record = self.record(changes.get("case", "loops/ours"), backend, status, check=name, checks=names)
            for key in ("is_golden_run", "evidence", "no_witness", "reported", "fixed", "parts_at"):
                del record[key]
            record["reason"] = reasons.get(status, "expected 1\nsaw 2")
            record["scenario"] = scenario(accepted="We drop that window." if status == "accepted" else "")
            records.append(record | changes)
        return records

    def loop_is(self, *statuses: str, **changes: Any) -> None:
        """Writes results in which both cases pass on the CPU."""
        self.results(*self.both(), *self.scenarios(*statuses, **changes))

    def both(self, backend: str = "cpu", status: str = "verified") -> list[Json]:
        return [self.record(case, backend, status) for case in ("one/first", "two/second")]

    def xml(self, *records: Json) -> str:
        """Returns what one process writes."""
        root, process = Element("testsuites"), next(self._processes)
        suite = SubElement(root, "testsuite")
        for record in records:
            _add_property(SubElement(suite, "testcase"), "ampguard", {"process": process} | record)
        return tostring(root, encoding="unicode")

    def program_xml(self, program: str, outcomes: dict[str, str], **changes: Any) -> str:
        """An outcome is "passed", "failed", "skipped", "not run", "disabled", or "" if a filter left it out."""
        root = Element("testsuites")
        record = {
            "format": FORMAT,
            "date": days_from_now(0),
            "build": build(),
            "sources": self.described.test_sources,
            "file": f"/a/checkout/{program}.cc",
            "process": next(self._processes),
            "environment": environment(),
            "tests": [f"Suite.{name}" for name in outcomes],
            "exceptions": {},
        }
        _add_property(root, "ampguard_tests", record | changes)
        suite = SubElement(root, "testsuite")
        for name, outcome in ((name, outcome) for name, outcome in outcomes.items() if outcome):
            test = SubElement(suite, "testcase", name=name, classname="Suite")
            if outcome == "failed":
                SubElement(test, "failure", message="a.cc:1\nit is wrong")
            if outcome == "skipped":
                SubElement(test, "skipped", message="a.cc:1\nit takes two devices")
            if outcome == "not run":
                SubElement(test, "skipped", message="a.cc:1\nnot run: no GPU")
                SubElement(SubElement(test, "properties"), "property", name="not_run", value="no GPU")
            if outcome == "disabled":
                test.set("status", "notrun")
        return tostring(root, encoding="unicode", short_empty_elements=False)

    def write_program(self, program: str, outcomes: dict[str, str], runner: str = "results", **changes: Any) -> None:
        self.write(f"{runner}/{program}/test.xml", self.program_xml(program, outcomes, **changes))

    def write_runner(self, folder: str, backend: str = "cpu", change: Callable[[Json], Json] = lambda _: {}) -> None:
        """Writes both cases, a file each. `change` returns the fields to replace in a record."""
        for record in self.both(backend):
            self.write(f"{folder}/cases/{record['case']}/{backend}.xml", self.xml(record | change(record)))

    def results(self, *records: Json) -> None:
        self.write("results/test.xml", self.xml(*records))

    def second_is(self, status: str = "verified", /, **changes: Any) -> None:
        """Writes results in which the first case passes on the CPU."""
        self.results(self.record("one/first"), self.record("two/second", "cpu", status, **changes))

    def gate(self, *words: object) -> int:
        arguments = [*map(str, words), "--out", str(self.root / "out")]
        subprocess.run([self.root / "tools/gate", *arguments], check=True)
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.redirect_stderr(text):
            try:
                status = main(self.root, arguments)
            except SystemExit as stop:
                status = int(stop.code or 0)
        self.output = text.getvalue()
        print(self.output)
        return status

    def judge(self, *more: object, require: str = "cpu") -> int:
        return self.gate(*more, "--require", require, "--results", "results")

    def keep_baseline(self, *more: object, require: str = "cpu") -> None:
        assert self.judge(*more, require=require) == 0
        self.write("baseline.json", self.read("out/verdict.json"))

    @property
    def blockers(self) -> list[str]:
        return [f"{each['subject']}: {each['reason']}" for each in self.verdict["blockers"]]

    @property
    def verdict(self) -> Any:
        return json.loads(self.read("out/verdict.json"))

    def status(self, case: str, column: str = "cpu") -> Any:
        return self.verdict["cases"][case][column]["status"]
