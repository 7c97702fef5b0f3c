"""The fields that the gate reads from result records. docs/suite/results.md describes them."""

from datetime import datetime
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from .files import require

RECORD_FORMAT = 3

T = TypeVar("T")
Date = Annotated[datetime, Meta(tz=True)]
# A variable's name is the one part of a rerun command that cannot be quoted.
Variable = Annotated[str, Meta(pattern="^[A-Za-z_][A-Za-z0-9_]*=")]


class Step(Struct, array_like=True):
    """A number that is absent is None, and one that is not finite is a string."""

    loss: float | str | None
    scale: float | str | None
    applied: bool
    grad_norm: float | str | None


class Arm(Struct):
    steps: list[Step]
    launches: dict[str, int]
    error: str
    violations: list[str]


class Report(Struct):
    url: str
    ticket: str
    symptom: str
    cause: str


class Environment(Struct, frozen=True, order=True):
    cuda: str
    cudnn: str
    driver: str
    gpus: tuple[str, ...]
    libtorch: str
    compiler: str
    flags: str

    def as_texts(self) -> dict[str, str]:
        return msgspec.structs.asdict(self) | {"gpus": ", ".join(self.gpus)}


class Build(Struct, frozen=True, order=True):
    """What repeats a build."""

    system: Literal["bazel", "cmake"]
    variables: tuple[Variable, ...]
    options: tuple[str, ...]


class Record(Struct):
    date: Date
    build: Build
    sources: str
    # Each process draws its own number, which tells a second run from a copy of the first.
    process: str
    environment: Environment


class HarnessRecord(Record):
    """The fields that a check and a scenario share. For a scenario, `case` names the loop."""

    own_sources: str
    files: dict[str, str]
    own_files: dict[str, str]
    case: str
    check: str
    checks: list[str]
    backend: str
    status: str
    reason: str
    exception: str
    report: Report


class CheckRecord(HarnessRecord):
    """One check of a case on one back end, as harness/record.cc writes it."""

    is_golden_run: bool
    evidence: str
    no_witness: str
    # For a golden run, `reported` is the curve that it was held to.
    reported: Arm
    fixed: Arm
    parts_at: int

    @property
    def is_audit(self) -> bool:
        return self.evidence.startswith("audit")


class ScenarioCause(Struct, frozen=True, order=True):
    order: int
    id: str
    title: str
    fix: str


class Scenario(Struct):
    case: str
    given: str
    # This is the team's reason for accepting the failure, or empty.
    accepted: str
    cause: ScenarioCause


class ScenarioRecord(HarnessRecord):
    """One scenario, as one loop played it on one back end."""

    scenario: Scenario


class ProgramRecord(Record):
    """One run of a test program, as kernels/testing/records.cc writes it."""

    file: str
    tests: list[str]
    exceptions: dict[str, str]


def convert(json: Any, version: int, kind: type[T]) -> T:
    """Checks the format before the fields, so that a file of another format is refused for that reason."""
    require(isinstance(json, dict) and "format" in json, "it names no format")
    require(json["format"] == version, f"it has format {json['format']!r}, and this gate reads {version}")
    return msgspec.convert(json, kind)
