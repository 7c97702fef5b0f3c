"""What a release needs, from the command line or from a fleet's file."""

import re
import tomllib
from dataclasses import dataclass, field
from datetime import date
from typing import Any

from .files import require
from .records import Environment
from .status import BACKENDS, HOST
from .text import one_line, printable

ELSEWHERE = " elsewhere"


def _words(text: str) -> str:
    return f" {' '.join(re.findall('[a-z0-9]+', text.lower()))} "


@dataclass(frozen=True)
class Column:
    """One column of the verdict: a back end, or one of a fleet's environments. An empty field matches anything."""

    name: str
    backend: str
    gpu: str = ""
    libtorch: str = ""
    required: bool = True

    def matches(self, environment: Environment) -> bool:
        numbers = re.split("[^0-9.]", environment.libtorch)[0]
        # A runner that has only tested the kernels names no LibTorch.
        if self.libtorch and environment.libtorch and not f"{numbers}.".startswith(f"{self.libtorch}."):
            return False
        # The tests run on the first GPU. Its name is matched by whole words, because an A10 is not an A100.
        return not self.gpu or any(_words(self.gpu) in _words(gpu) for gpu in environment.gpus[:1])

    def demands_all_of(self, other: "Column") -> bool:
        """Says whether every result that counts here would count in the other column too."""
        has_libtorch = not other.libtorch or f"{self.libtorch}.".startswith(f"{other.libtorch}.")
        return self.backend == other.backend and has_libtorch and (not other.gpu or _words(other.gpu) in _words(self.gpu))

    @property
    def description(self) -> str:
        return self.backend + (self.gpu and f" on {self.gpu}") + (self.libtorch and f", LibTorch {self.libtorch}")


@dataclass(frozen=True)
class Quarantine:
    case: str
    check: str
    environment: str
    reason: str
    until: date

    def holds_in(self, column: str) -> bool:
        return self.environment in ("", column)


@dataclass
class Policy:
    columns: list[Column]
    is_fleet: bool = False
    quarantine: list[Quarantine] = field(default_factory=list)
    repeat: int = 1
    allow_open: bool = False
    max_slowdown: float = 0.1
    # These are the names that --accept was given.
    accepted: frozenset[str] = frozenset()

    @property
    def other_columns(self) -> list[Column]:
        """These take the results that count in no required column."""
        columns = []
        for backend in (*BACKENDS, HOST):
            is_taken = self.is_fleet or backend in self.required
            columns.append(Column(f"{backend}{ELSEWHERE}" if is_taken else backend, backend, required=False))
        return columns

    @property
    def required(self) -> list[str]:
        return [column.name for column in self.columns if column.required]

    @property
    def backends(self) -> list[str]:
        return [name for name in BACKENDS if any(column.required and column.backend == name for column in self.columns)]


def requiring(backends: list[str]) -> Policy:
    return Policy([Column(backend, backend, required=backend in backends) for backend in BACKENDS])


def parse_fleet(text: str) -> Policy:
    file = tomllib.loads(text)
    _require_table(file, "the file", ("environments", "quarantine"))
    environments, entries = file.get("environments", {}), file.get("quarantine", [])
    require(isinstance(environments, dict) and environments, "it has no [environments.<name>]")
    require(isinstance(entries, list), "each entry of the quarantine begins with [[quarantine]]")
    policy = Policy([_column(printable(name), table) for name, table in environments.items()], is_fleet=True)
    policy.quarantine = [_quarantine(number, table, policy) for number, table in enumerate(entries, 1)]
    return policy


def _require_table(table: object, where: str, keys: tuple[str, ...]) -> None:
    if not isinstance(table, dict):
        raise ValueError(f"{where}: expected a table with {', '.join(keys)}")  # noqa: TRY004
    for key in table:
        require(key in keys, f"{where}: '{key}' is none of {', '.join(keys)}")


def _text(table: dict[str, Any], key: str, where: str, optional: bool = False) -> str:
    if key not in table:
        require(optional, f"{where}: {key} is missing")
        return ""
    # As a number, LibTorch 2.10 would be 2.1.
    require(isinstance(table[key], str), f"{where}: {key} has to be in quotes")
    require(table[key].strip(), f"{where}: {key} is empty")
    return printable(one_line(table[key]))


def _column(name: str, table: Any) -> Column:
    where = f"[environments.{name}]"
    _require_table(table, where, ("backend", "gpu", "libtorch"))
    gpu, libtorch = (_text(table, key, where, optional=True) for key in ("gpu", "libtorch"))
    backend = _text(table, "backend", where)
    require(name, "an environment needs a name")
    require(not name.endswith(ELSEWHERE), f"{where}: the gate keeps such names for results outside the fleet")
    require(backend in BACKENDS, f"{where}: there is no back end named {backend}")
    require(not gpu or backend == "cuda", f"{where}: only cuda runs on a GPU")
    require(re.fullmatch("[0-9.]*", libtorch), f'{where}: libtorch is a version such as "2.14"')
    return Column(name, backend, gpu, libtorch)


def _quarantine(number: int, table: Any, policy: Policy) -> Quarantine:
    where = f"[[quarantine]] number {number}"
    _require_table(table, where, ("case", "check", "environment", "reason", "until"))
    require(type(table.get("until")) is date, f"{where}: until has to be a date with no quotes, such as 2027-01-31")
    case, check, reason = (_text(table, key, where) for key in ("case", "check", "reason"))
    environment = _text(table, "environment", where, optional=True)
    require(environment in ("", *policy.required), f"{where}: there is no environment named {environment}")
    return Quarantine(case, check, environment, reason, table["until"])
