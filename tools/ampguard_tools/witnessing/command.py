"""Runs a case's scenario on the upstream release that has the bug, and checks the committed record of what it saw.

A script with no record, or one that has changed since, gets a new record. Exits with 1 if a witness fails, and with 2 on
wrong usage. See docs/suite/witnesses.md.
"""

import re
import sys
from collections.abc import Callable
from pathlib import Path

from ..commands import ROOT, exit_with, parser_for
from .environment import Environment, WitnessError
from .record import Json, Script, differing, showing

NEWEST_PYTHON = "3.13"


def name_of(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()


def label(pins: list[str]) -> str:
    return ", ".join(pin.replace("==", " ") for pin in pins)


def pins_of(script: Script) -> dict[str, list[str]]:
    return {"bad": script.bad} | ({"good": script.good} if script.good else {})


def write_record(script: Script) -> None:
    releases: Json = {}
    for kind, pins in pins_of(script).items():
        environment = Environment.resolved(script.python, pins + script.helpers)
        checks = environment.run(script.path)
        if kind == "bad" and (silent := sorted(checks.keys() - showing(checks))):
            raise WitnessError(f"{label(pins)} does not show the symptom in {', '.join(silent)}: {checks[silent[0]]}")
        if kind == "good" and (still := showing(checks)):
            raise WitnessError(f"{label(pins)} still shows the symptom in {', '.join(still)}: {checks[still[0]]}")
        releases[kind] = {"release": label(pins), "python": script.python, "packages": environment.packages}
        releases[kind]["checks"] = checks
    script.write(releases)


def check_record(script: Script, record: Json) -> None:
    for kind in pins_of(script):
        release = record[kind]
        seen = Environment(release["python"], tuple(release["packages"])).run(script.path)
        if changed := differing(release["checks"], seen):
            raise WitnessError(f"{release['release']} differs from the record in {changed[0]}: {seen.get(changed[0])}")


def witness(script: Script) -> str:
    record = script.record()
    if record is None:
        write_record(script)
    else:
        check_record(script, record)
    gone = f", and not in {label(script.good)}" if script.good else ""
    return f"{'as recorded' if record else 'record written'}: the symptom shows in {label(script.bad)}{gone}"


def on_latest(script: Script) -> str:
    upstream = [name_of(pin) for pin in script.bad]
    environment = Environment.resolved(NEWEST_PYTHON, upstream + [name_of(each) for each in script.helpers])
    release = label([package for package in environment.packages if name_of(package) in upstream])
    try:
        checks = environment.run(script.path)
    except WitnessError as error:
        return f"unknown: the script does not run on {release}: {str(error).rpartition(chr(10))[2][:120]}"
    if still := showing(checks):
        return f"still in {release}" + (f", in {len(still)} of {len(checks)} checks" if len(still) < len(checks) else "")
    return f"gone from {release}"


def is_current(script: Script) -> str:
    if script.record() is None:
        raise WitnessError("it has no record of the script as it is now; run tools/witness on it")
    return ""


def main(arguments: list[str], root: Path = ROOT) -> int:
    parser = parser_for("tools/witness", __doc__)
    parser.add_argument("cases", nargs="*", metavar="FAMILY/NAME")
    parser.add_argument("--all", action="store_true", help="every case that has a witness")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--latest", action="store_true", help="say which bugs the newest releases have; records nothing")
    mode.add_argument("--stale", action="store_true", help="only look for scripts that are newer than their records")
    options = parser.parse_args(arguments)
    if not (options.cases or options.all or options.latest or options.stale):
        parser.error("name a case, or give --all, --latest or --stale")
    paths = {f"{path.parent.name}/{path.stem}": path for path in sorted(root.glob("cases/*/*.py"))}
    paths = {name: path for name, path in paths.items() if not path.with_name("BUILD").exists()}
    names = [re.sub(r"^(//cases:|cases/)|\.(py|cc|json)$", "", name) for name in options.cases] or list(paths)
    for name in names:
        if name not in paths:
            parser.error(f"there is no witness cases/{name}.py")

    work: Callable[[Script], str] = on_latest if options.latest else is_current if options.stale else witness
    status = 0
    for name in names:
        try:
            if said := work(Script.read(paths[name])):
                print(f"{name}: {said}", flush=True)
        except WitnessError as error:
            print(f"{name}: FAILED: {error}", file=sys.stderr, flush=True)
            status = 1
    return status


if __name__ == "__main__":
    exit_with(main)
