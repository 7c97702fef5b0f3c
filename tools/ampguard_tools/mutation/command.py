"""Plants small faults in a scratch copy of the tree, one at a time, and says which tests catch each.

Exits with 0 if each fault was caught by every test that it names, 1 if not, and 2 on an error: a fault that no longer
applies or does not compile, or tests that fail with no fault planted.
"""

import json
import re
import shutil
import subprocess
import tomllib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..commands import ROOT, CannotRun, exit_with, parser_for, scratch_folder, tree_files
from . import generated
from .hunt import Hunt, Program

ALL_TESTS = ["//cases/...", "//harness/...", "//kernels/...", "//lib/..."]
TESTS_FAILED = 3  # Bazel exits with this status if everything was built and a test failed.


@dataclass(frozen=True)
class Fault:
    name: str
    file: str
    old: str
    new: str
    caught_by: list[str]
    needs_devices: bool = False  # Only the simulated back end can show such a fault.

    def planted_in(self, source: str) -> str:
        if (count := source.count(self.old)) != 1:
            raise CannotRun(f"it no longer applies: its old text stands {count} times in {self.file}")
        return source.replace(self.old, self.new)


def read_faults(path: Path, names: list[str]) -> list[Fault]:
    try:
        faults = {name: Fault(name, **fields) for name, fields in tomllib.loads(path.read_text("utf-8-sig")).items()}
    except (OSError, TypeError, ValueError) as error:
        raise CannotRun(f"{path}: {error}") from error
    for fault in faults.values():
        if not all(isinstance(text, str) for text in (fault.file, fault.old, fault.new)) or fault.old == fault.new:
            raise CannotRun(f"{fault.name}: file, old and new must be strings, and new must differ from old")
        if not re.fullmatch(r"(lib|kernels)(/\w[\w.]*)+", fault.file):
            raise CannotRun(f"{fault.name}: {fault.file!r} is not under lib/ or kernels/")
        targets = fault.caught_by if isinstance(fault.caught_by, list) else []
        if not targets or not all(re.fullmatch(r"//\S*:\S+", str(target)) for target in targets):
            raise CannotRun(f"{fault.name}: caught_by must list targets such as //lib/train:trainer_test")
    if unknown := [name for name in names if name not in faults]:
        raise CannotRun(f"no fault is named {unknown[0]!r}; --list has the names")
    if not faults:
        raise CannotRun(f"{path} has no faults")
    return [faults[name] for name in names or faults]


@contextmanager
def scratch_copy(root: Path) -> Iterator[Path]:
    """Copies the working tree with its uncommitted changes."""
    with scratch_folder() as folder:
        tree = folder / "tree"
        for name in [*tree_files(root), "user.bazelrc"]:
            if (root / name).is_file():
                (tree / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(root / name, tree / name)
        try:
            yield tree
        finally:
            # This ends the copy's own Bazel server, and frees what it has built.
            subprocess.run([tree / "tools/bazel", "clean", "--expunge"], cwd=tree, capture_output=True, check=False)


def failing_tests(tree: Path, targets: list[str], *options: str) -> list[str]:
    events = tree.parent / "events.json"
    # This option follows that of tools/bazel, and so takes its place.
    command = ["tools/bazel", "test", f"--build_event_json_file={events}", "--test_output=summary", *options]
    command += ["--", *targets]
    bazel = subprocess.run(command, cwd=tree, capture_output=True, text=True, errors="replace", check=False)
    if bazel.returncode not in (0, TESTS_FAILED):
        complaints = [line for line in bazel.stderr.splitlines() if re.search("error:|ERROR:", line)]
        raise CannotRun("it does not build:\n    " + "\n    ".join(complaints[:5] or [bazel.stderr[-2000:]]))
    return sorted(
        event["id"]["testSummary"]["label"]
        for event in map(json.loads, events.read_text().splitlines())
        if event.get("testSummary", {}).get("overallStatus") in ("FAILED", "TIMEOUT")
    )


def source_of(tree: Path, fault: Fault) -> str:
    if not (tree / fault.file).is_file():
        raise CannotRun(f"it no longer applies: there is no {fault.file}")
    return (tree / fault.file).read_text()


@contextmanager
def planted(tree: Path, fault: Fault) -> Iterator[None]:
    original = source_of(tree, fault)
    try:
        (tree / fault.file).write_text(fault.planted_in(original))
        yield
    finally:
        (tree / fault.file).write_text(original)


def check_that_they_apply(root: Path, faults: list[Fault]) -> int:
    stale = 0
    for fault in faults:
        try:
            fault.planted_in(source_of(root, fault))
        except CannotRun as error:
            stale += 1
            print(f"{fault.name}: {error}")
    print(f"{len(faults) - stale} of {len(faults)} faults apply")
    return 2 if stale else 0


def hide_without_devices(tree: Path, faults: list[Fault]) -> bool:
    """Says whether all other back ends pass with all of `faults` planted at once."""
    with ExitStack() as stack:
        for fault in faults:
            stack.enter_context(planted(tree, fault))
        red = failing_tests(tree, ALL_TESTS, "--test_filter=-*/simulated")
    print(f"With the {len(faults)} faults that need devices planted, other back ends fail:", *(red or ["nowhere"]))
    return not red


def try_faults(root: Path, faults: list[Fault], also_run: list[str]) -> int:
    counts = dict.fromkeys(("caught", "missed", "survived", "error"), 0)
    with scratch_copy(root) as tree:
        print("Testing the tree with no fault planted.", flush=True)
        if red := failing_tests(tree, sorted({*also_run, *(test for fault in faults for test in fault.caught_by)})):
            raise CannotRun(f"with no fault planted, these already fail: {' '.join(red)}")
        for fault in faults:
            try:
                with planted(tree, fault):
                    catchers = failing_tests(tree, [*fault.caught_by, *also_run])
                missed = [test for test in fault.caught_by if test not in catchers]
                outcome = "survived" if not catchers else "missed" if missed else "caught"
                details = catchers + [f"NOT {test}" for test in missed]
            except CannotRun as error:
                outcome, details = "error", [str(error)]
            counts[outcome] += 1
            print(f"{outcome:<9}{fault.name}", *details, sep="\n" + " " * 11, flush=True)
        on_devices = [fault for fault in faults if fault.needs_devices]
        hidden = not on_devices or counts["error"] > 0 or hide_without_devices(tree, on_devices)
    print(", ".join(f"{outcome}: {count}" for outcome, count in counts.items()))
    return 2 if counts["error"] else 0 if hidden and counts["caught"] == len(faults) else 1


def sources_of(tree: Path, program: str) -> str:
    """Returns the text of PROGRAM.cc, and of each PROGRAM.TOPIC.cc, in which a case keeps further checks."""
    return "".join(file.read_text() for file in [*tree.glob(f"{program}.cc"), *tree.glob(f"{program}.*.cc")])


def built_tests(tree: Path, pattern: str) -> list[Program]:
    """Puts the quick tests first, as far as their sources tell, because they are run most often."""
    query = ["tools/bazel", "query", f"kind(cc_test, {pattern})"]
    labels = subprocess.run(query, cwd=tree, capture_output=True, text=True, check=True).stdout.split()
    build = subprocess.run(["tools/bazel", "build", *labels], cwd=tree, capture_output=True, text=True, check=False)
    if build.returncode != 0:
        raise CannotRun("the generated faults do not build:\n" + build.stderr[-4000:])
    sources = {path: sources_of(tree, path) for path in (label[2:].replace(":", "/") for label in labels)}
    paths = sorted(sources, key=lambda path: ("ranks" in sources[path], len(sources[path])))
    built = (tree / "bazel-bin").resolve()
    return [Program(built / path, built / f"{path}.runfiles/ampguard") for path in paths]


def try_generated(root: Path, count: int, seed: int) -> int:
    with scratch_copy(root) as tree:
        every_site = generated.find_sites(tree, generated.FILES)
        sites = generated.choose(every_site, count, seed)
        generated.plant(tree, sites)
        hunt = Hunt(len(sites))
        for name, pattern in (("The cases", "//cases/..."), ("All tests", "//kernels/... + //lib/... - //lib/examples/...")):
            hunt.through_all(built_tests(tree, pattern))
            print(f"{name} catch {len(hunt.caught_by)} of {len(sites)} faults, chosen from {len(every_site)}.", flush=True)
    for number, site in enumerate(sites):
        outcome = "caught" if number in hunt.caught_by else "survived" if number in hunt.reached else "unreached"
        print(f"{outcome:<10}{site}" + (f"\n          by {hunt.caught_by[number]}" if outcome == "caught" else ""))
    return 0 if len(hunt.caught_by) == len(sites) else 1


def main(arguments: list[str], root: Path = ROOT) -> int:
    parser = parser_for("tools/mutate", __doc__)
    parser.add_argument("names", nargs="*", metavar="FAULT", help="only these faults")
    parser.add_argument("--list", action="store_true", help="name the faults, and run nothing")
    parser.add_argument("--check", action="store_true", help="only check that each fault still applies")
    parser.add_argument("--all-tests", action="store_true", help="run every test, not only those that a fault names")
    parser.add_argument("--faults", type=Path, default=root / "tools/mutation/faults.toml", metavar="FILE")
    parser.add_argument("--generated", type=int, metavar="COUNT", help="make up this many faults in place of those")
    parser.add_argument("--seed", type=int, default=0, help="by which --generated chooses them")
    options = parser.parse_args(arguments)
    if options.generated is not None and (options.generated < 1 or options.names or options.check or options.list):
        parser.error("--generated takes a count of at least 1, and goes only with --seed")
    if options.generated:
        return try_generated(root, options.generated, options.seed)
    faults = read_faults(options.faults, options.names)
    if options.check:
        return check_that_they_apply(root, faults)
    if not options.list:
        return try_faults(root, faults, ALL_TESTS if options.all_tests else [])
    for fault in faults:
        print(f"{fault.name:<45}{fault.file}")
    return 0


if __name__ == "__main__":
    exit_with(main)
