"""Writes the command that reruns a cell, in the build that it failed in."""

import os
import re
import shlex
from pathlib import Path, PurePosixPath

from .cells import Cell
from .records import Build
from .status import HOST, Status
from .text import printable
from .tree import Kind, Tree, is_bazel_package
from .verdict import Verdict

# CMake gets a folder of its own, so that the user's build keeps its settings.
CMAKE_FOLDER = "build-rerun"


class Reruns:
    def __init__(self, verdict: Verdict) -> None:
        self.tree = verdict.tree
        self.runs = max(verdict.policy.repeat, 10)
        self.builds = {(each.kind, each.backend, each.runner, each.build) for each in verdict.results.all_outcomes()}

    def command(self, name: str, backend: str, cell: Cell) -> str:
        tree, kind = self.tree, self.tree.subjects[name]
        backend = HOST if cell.on_host else backend
        runs = self.runs if cell.status == Status.FLAKY else 1
        build = cell.outcome.build if cell.outcome else self._likely_build(kind, backend, cell.crash_file)
        is_own = kind == Kind.OWN_CASE
        ours = shlex.quote(printable(os.path.relpath(tree.root.resolve(), tree.project.resolve()))) if tree.project else ""
        if not build and is_own and not tree.project_uses_bazel:
            return _ctest("build", name, backend, runs)
        if build and build.system == "cmake":
            target = ("" if kind == Kind.TEST else "case.") + name.replace("/", ".")
            command = shlex.join(["cmake", "--fresh", "-S", ".", "-B", CMAKE_FOLDER, *build.options])
            command += f" && cmake --build {CMAKE_FOLDER} --target {shlex.quote(target)}"
            command += f" && {_ctest(CMAKE_FOLDER, name, backend, runs)}"
        else:
            build = build or Build("bazel", (), ())
            variables = (f"{key}={shlex.quote(value)}" for key, _, value in (v.partition("=") for v in build.variables))
            uncached = "--config=gpu" if backend == "cuda" else "--nocache_test_results"
            words = [*variables, f"{ours}/tools/bazel" if is_own else "tools/bazel", "test", uncached]
            words += [*map(shlex.quote, build.options), _bazel_selection(tree, name, backend, cell.check)]
            command = " ".join(words) + (f" --runs_per_test={runs}" if runs > 1 else "")
        return f"(cd {ours} && {command})" if tree.project and not is_own else command

    def _likely_build(self, kind: Kind, backend: str, crash: Path | None) -> Build | None:
        """A process that left no record was built as its runner's others were, or as all others on its back end."""
        near = [(runner, build) for its_kind, on, runner, build in self.builds if its_kind == kind and backend in (on, HOST)]
        of_its_runner = {build for runner, build in near if crash and crash.is_relative_to(runner)}
        builds = of_its_runner or {build for _, build in near}
        return builds.pop() if len(builds) == 1 else None


def _ctest(folder: str, name: str, backend: str, runs: int) -> str:
    repeat = f" --repeat until-fail:{runs}" if runs > 1 else ""
    return f"ctest --test-dir {folder} --output-on-failure -R {shlex.quote(f'^{re.escape(name)}/{backend}$')}{repeat}"


def _bazel_selection(tree: Tree, name: str, backend: str, check: str) -> str:
    if tree.subjects[name] == Kind.TEST:
        label, tests = _test_label(tree, PurePosixPath(name)), check
    else:
        label, tests = f"//cases:{name}", f"*.{check}" if check else "*"
    if tests and backend != HOST:
        tests += f"/{backend}"
    return f"{shlex.quote(label)} --test_filter={shlex.quote(tests or '*')}"


def _test_label(tree: Tree, program: PurePosixPath) -> str:
    folders = program.parents[:-1]
    package = next((folder for folder in folders if is_bazel_package(tree.root / folder)), folders[-1])
    return f"//{package}:{program.relative_to(package)}"
