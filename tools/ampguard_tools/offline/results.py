"""What the runner knows of finished work, and the archive in which the gate reads it.

A piece of work has finished once it has a record, which is a JUnit file as CTest writes it. The record tells the gate of
a crash or a timeout, which leave no file of GoogleTest's, and tells the next call what it need not repeat.
"""

import shutil
import tarfile
from collections.abc import Iterable
from pathlib import Path
from xml.etree import ElementTree


def write_junit(path: Path, name: str, failure: str = "", detail: str = "") -> None:
    suite = ElementTree.Element("testsuite")
    case = ElementTree.SubElement(suite, "testcase", name=name)
    if failure:
        ElementTree.SubElement(case, "failure", message=failure).text = detail
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".part")
    ElementTree.ElementTree(suite).write(partial, encoding="utf-8")
    partial.replace(path)


class Results:
    def __init__(self, build: Path, out: Path) -> None:
        self.folder = build / "results"
        self.archive = out / "ampguard-results.tar.gz"
        # This holds a file for each step of a command that is not done yet.
        self.unfinished = build / "unfinished"
        self.build_never_fits = self.unfinished / "build-never-fits"
        for folder in (self.folder, self.unfinished, out):
            folder.mkdir(parents=True, exist_ok=True)

    def log(self, step: str) -> Path:
        return self.folder / f"{step}.log"

    def _record_file(self, step: str, name: str) -> Path:
        return self.folder / f"ctest-{step}" / f"{name}.xml"

    def record(self, step: str, name: str, failure: str = "", detail: str = "") -> None:
        write_junit(self._record_file(step, name), name, failure, detail)

    def forget(self, name: str) -> None:
        """Deletes what the test or the benchmark itself has written."""
        for ending in ("xml", "json"):
            (self.folder / f"{name}.{ending}").unlink(missing_ok=True)

    def was_not_run(self, name: str) -> bool:
        """Says whether the program has recorded, for any of its tests, that something kept it from running."""
        file = self.folder / f"{name}.xml"
        text = file.read_text(encoding="utf-8", errors="replace") if file.exists() else "<testsuites/>"
        return ElementTree.fromstring(text).find(".//testcase[skipped]/properties/property[@name='not_run']") is not None

    def has_finished(self, step: str, name: str) -> bool:
        return self._record_file(step, name).exists()

    def failures(self, step: str) -> list[str]:
        return [
            f"{case.get('name')}: {failure.get('message')} {failure.text or ''}".strip()
            for file in sorted(self.folder.glob(f"ctest-{step}/**/*.xml"))
            for case in ElementTree.parse(file).iter("testcase")
            for failure in case.iter("failure")
        ]

    def block(self, steps: Iterable[str]) -> None:
        """Marks each step as failed until it has ended, so that the archive blocks the gate however the call ends."""
        self.archive.unlink(missing_ok=True)
        for step in steps:
            write_junit(self.folder / f"step-{step}.xml", f"./run {step}", "it failed or did not finish")
        self.pack()

    def begin(self, step: str) -> None:
        """Carries on with a step that an earlier call left unfinished, and starts any other afresh."""
        if not (self.unfinished / step).exists():
            shutil.rmtree(self.folder / f"ctest-{step}", ignore_errors=True)
            self.log(step).write_bytes(b"")
            (self.unfinished / step).touch()

    def end(self, step: str) -> None:
        """Each failure now has a record of its own, which the gate can hold against a quarantine."""
        (self.unfinished / step).unlink()
        self.build_never_fits.unlink(missing_ok=True)
        (self.folder / f"step-{step}.xml").unlink()

    def drop_all(self) -> None:
        for folder in (self.folder, self.unfinished):
            shutil.rmtree(folder)
            folder.mkdir()

    def _unless_cut_off(self, member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        """What a test wrote before it was cut off is no result, and may be half a file."""
        path = Path(member.name).relative_to("results")
        if path.suffix not in (".xml", ".json") or path.parts[0].startswith(("ctest-", "step-")):
            return member
        records = (folder / path.with_suffix(".xml") for folder in self.folder.glob("ctest-*"))
        return member if any(record.exists() for record in records) else None

    def pack(self) -> None:
        # The gate reads every *.tar.gz in a folder, so the unfinished file has another ending.
        partial = self.archive.with_suffix(".part")
        with tarfile.open(partial, "w:gz", compresslevel=6) as archive:
            archive.add(self.folder, "results", filter=self._unless_cut_off)
        partial.replace(self.archive)
