"""The sources that are being judged: their digests, and the cases, loops and test programs that they hold."""

import re
from dataclasses import dataclass, field
from enum import Enum, auto
from glob import glob
from pathlib import Path

from .files import read_file, require
from .sources import Hashes, Sources
from .text import printable

# A release needs every *_test.cc in these folders.
TESTED_FOLDERS = ("kernels", "simulator", "lib", "harness")


class Kind(Enum):
    CASE = auto()
    OWN_CASE = auto()
    TEST = auto()


def is_bazel_package(folder: Path) -> bool:
    return (folder / "BUILD").exists() or (folder / "BUILD.bazel").exists()


@dataclass
class Tree:
    ours: Sources
    # A project that depends on ampguard may keep cases of its own.
    own: Sources | None
    # These are the digests that results carry.
    sources: str
    test_sources: str
    own_sources: str = ""
    # A subject is a case, such as scaler/overflow, or a test program, such as lib/amp/autocast_test.
    subjects: dict[str, Kind] = field(default_factory=dict)
    # These subjects are loops. A loop is built and run as a case is, and so it has the kind of one.
    loops: set[str] = field(default_factory=set)
    # A stray is a file that looks like a case and that no build takes for one. Each maps to the reason.
    strays: dict[str, str] = field(default_factory=dict)
    # A case's result has to list the files that belong to the case, and a loop's those that hold scenarios too.
    needed_files: dict[str, set[str]] = field(default_factory=dict)
    scenario_files: set[str] = field(default_factory=set)
    own_scenario_files: set[str] = field(default_factory=set)

    @property
    def root(self) -> Path:
        return self.ours.folder

    @property
    def project(self) -> Path | None:
        return self.own.folder if self.own else None

    def sources_of(self, name: str) -> Sources:
        return self.own if self.own and self.subjects[name] == Kind.OWN_CASE else self.ours

    def require_current(self, name: str, files: Hashes, own_files: Hashes) -> None:
        """Holds the files that a result of this case or loop lists to the tree."""
        sides = [(self.ours, files, self.scenario_files)]
        if self.own and self.subjects[name] == Kind.OWN_CASE:
            sides.append((self.own, own_files, self.own_scenario_files))
        for sources, listed, of_scenarios in sides:
            needed = self.needed_files.get(name, set()) if sources is self.sources_of(name) else set()
            sources.require_current(listed, needed | of_scenarios if name in self.loops else needed)

    @property
    def project_uses_bazel(self) -> bool:
        names = ("MODULE.bazel", "WORKSPACE", "WORKSPACE.bazel")
        return self.project is not None and any((self.project / name).exists() for name in names)


def describe_tree(root: Path, project: Path | None = None) -> Tree:
    script, ours = root.absolute() / "tools/build/source_digest", Sources(root)
    tree = Tree(ours, Sources(project) if project else None, ours.add_digest(script), ours.add_digest(script, "--tests"))
    for folder in TESTED_FOLDERS:
        for file in (root / folder).rglob("[!.]*_test.cc"):
            tree.subjects[printable(file.relative_to(root).with_suffix(""))] = Kind.TEST
    _add_cases(tree, root / "cases", Kind.CASE)
    tree.scenario_files = _add_files_of_cases(tree, ours, Kind.CASE)
    if project and tree.own:
        require(not project.samefile(root), "--project names ampguard itself; leave it out")
        _add_cases(tree, project / "cases", Kind.OWN_CASE)
        tree.own_sources = tree.own.add_digest(script, "--own")
        tree.own_scenario_files = _add_files_of_cases(tree, tree.own, Kind.OWN_CASE)
    tree.subjects = dict(sorted(tree.subjects.items()))
    return tree


def _add_cases(tree: Tree, cases: Path, kind: Kind) -> None:
    require(cases.is_dir(), f"there is no folder {cases}")
    for path in map(Path, sorted(glob("**", root_dir=cases, recursive=True, include_hidden=True))):
        is_source = re.fullmatch(r"[^.].*\.(c|cc|cp|cpp|cxx|c\+\+|cu)", path.name, re.IGNORECASE | re.DOTALL)
        if not is_source or (cases / path).is_dir():
            continue
        # A folder with a BUILD file is shared code to both builds.
        shared = is_bazel_package(cases / path.parts[0])
        if shared and not _uses_macro(cases / path, b"CASE|MORE_CHECKS|LOOP"):
            continue
        case = path.with_name(path.name.partition(".")[0])
        if shared or path.suffix != ".cc" or len(path.parts) != 2:
            tree.strays[f"cases/{path}"] = "only cases/<family>/<name>.cc is built, in a family with no BUILD file"
        elif "." not in path.stem:
            require(printable(case) not in tree.subjects, f"ampguard has a case named {case} too; rename yours")
            tree.subjects[printable(case)] = kind
            if _uses_macro(cases / path, b"LOOP"):
                tree.loops.add(printable(case))
        elif not (cases / f"{case}.cc").exists():
            tree.strays[f"cases/{path}"] = "a file <name>.<topic>.cc is built only with a <name>.cc beside it"


def _add_files_of_cases(tree: Tree, sources: Sources, kind: Kind) -> set[str]:
    """Works out which files each case's result has to list, and returns those that a loop's has to list as well."""
    of_scenarios: set[str] = set()
    for name, files in _files_by_case(tree, sources.folder / "cases", kind).items():
        headers = {sources.add(file) for file in files[0].parent.glob("[!.]*.h") if file.is_file()}
        tree.needed_files[name] = headers | {sources.add(file) for file in files}
        holders = [file for file in files if file.suffix == ".cc" and b"add_scenario(" in read_file(file)]
        if holders and name not in tree.loops:
            of_scenarios |= headers | {f"cases/{name}.cc", *map(sources.add, holders)}
    return of_scenarios


def _files_by_case(tree: Tree, cases: Path, kind: Kind) -> dict[str, list[Path]]:
    files: dict[str, list[Path]] = {}
    for path in glob("*/*.*", root_dir=cases):
        family, _, file = path.partition("/")
        name = printable(f"{family}/{file.partition('.')[0]}")
        if tree.subjects.get(name) == kind and (cases / path).is_file():
            files.setdefault(name, []).append(cases / path)
    return files


def _uses_macro(source: Path, names: bytes) -> bool:
    return source.is_file() and bool(re.search(rb"^AMPGUARD_(%b)\(" % names, read_file(source), re.MULTILINE))
