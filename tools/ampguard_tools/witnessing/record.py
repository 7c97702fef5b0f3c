"""A witness script's header, and the record of what it saw. docs/suite/witnesses.md describes both."""

import hashlib
import json
import math
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .environment import WitnessError

FORMAT = 1
Json = dict[str, Any]


@dataclass(frozen=True)
class Script:
    path: Path
    digest: str
    python: str
    bad: list[str]
    good: list[str]
    helpers: list[str]
    replaced: str

    @staticmethod
    def read(path: Path) -> "Script":
        text = path.read_text(encoding="utf-8-sig")
        block = re.search(r"^# /// witness *\n((?:#.*\n)*?)# /// *$", text, re.MULTILINE)
        if block is None:
            raise WitnessError("the script needs a header between the lines '# /// witness' and '# ///'")
        try:
            header = tomllib.loads(re.sub(r"^# ?", "", block[1], flags=re.MULTILINE))
        except tomllib.TOMLDecodeError as error:
            raise WitnessError(f"the script's header is not TOML: {error}") from error
        kinds = {"python": str, "bad": list, "good": list, "helpers": list, "replaced": str}
        for key, value in header.items():
            if key not in kinds:
                raise WitnessError(f"the header's key '{key}' is not one of {', '.join(kinds)}")
            if not isinstance(value, kinds[key]):
                raise WitnessError(f"the header's '{key}' has to be {'in quotes' if kinds[key] is str else 'a list'}")
        if not {"python", "bad"} <= header.keys():
            raise WitnessError("the header needs 'python' and 'bad'")
        for pin in header["bad"] + header.get("good", []):
            if not re.fullmatch(r"\w[\w.-]*==\w[\w.+]*", str(pin)):
                raise WitnessError(f"'{pin}' does not name one release, as in torch==1.4.0")
        fields = {"good": [], "helpers": [], "replaced": ""} | header
        return Script(path, hashlib.sha256(text.encode()).hexdigest(), **fields)

    @property
    def record_path(self) -> Path:
        return self.path.with_suffix(".json")

    def record(self) -> Json | None:
        """Returns the record, or None unless it was made from the script as it is."""
        try:
            record = json.loads(self.record_path.read_bytes()) if self.record_path.exists() else {}
        except ValueError as error:
            raise WitnessError(f"its record is not JSON, so delete it and run this again: {error}") from error
        return record if (record.get("format"), record.get("script")) == (FORMAT, self.digest) else None

    def write(self, releases: Json) -> None:
        record = {"format": FORMAT, "script": self.digest, "replaced": self.replaced} | releases
        self.record_path.write_text(as_text(record, levels=3) + "\n")


def as_text(value: Any, levels: int, indent: str = "") -> str:
    """Returns JSON with a line for each check, so that a diff shows which one changed."""
    if levels == 0 or not isinstance(value, dict):
        return json.dumps(value)
    lines = [f"{indent} {json.dumps(key)}: {as_text(each, levels - 1, indent + ' ')}" for key, each in value.items()]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def close(first: Any, second: Any, absolute: float, relative: float) -> bool:
    if not isinstance(first, list) and not isinstance(second, list):
        return first == second or math.isclose(float(first), float(second), rel_tol=relative, abs_tol=absolute)
    if not isinstance(first, list):
        first = [first] * len(second)
    if not isinstance(second, list):
        second = [second] * len(first)
    return len(first) == len(second) and all(close(a, b, absolute, relative) for a, b in zip(first, second))


def same_outcome(recorded: Json, seen: Json) -> bool:
    if recorded | {"observed": recorded["observed"].keys()} != seen | {"observed": seen["observed"].keys()}:
        return False
    for name, was in recorded["observed"].items():
        now = seen["observed"][name]["values"]
        if was["values"].keys() != now.keys():
            return False
        if not all(close(data, now[part], was["absolute"], was["relative"]) for part, data in was["values"].items()):
            return False
    return True


def differing(recorded: Json, seen: Json) -> list[str]:
    """Returns the checks that did not come out as recorded."""
    both = {name: (recorded.get(name, []), seen.get(name, [])) for name in recorded | seen}
    return [name for name, (was, now) in both.items() if len(was) != len(now) or not all(map(same_outcome, was, now))]


def showing(checks: Json) -> list[str]:
    """Returns the checks in which some rank had the symptom."""
    return [name for name, ranks in checks.items() if any(rank["shows"] for rank in ranks)]
