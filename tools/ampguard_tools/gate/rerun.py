"""Writes the command that reruns a cell."""

import os
import shlex
from pathlib import PurePosixPath

from .cells import Cell
from .status import Status
from .text import printable
from .tree import Kind, Tree, is_bazel_package


def rerun_command(tree: Tree, name: str, backend: str, cell: Cell, repeat: int) -> str:
    kind = tree.subjects[name]
    if kind == Kind.OWN_CASE and not tree.project_uses_bazel:
        return f"ctest --test-dir build --output-on-failure -R {shlex.quote(f'^{name}/{backend}$')}"

    if kind == Kind.TEST:
        label, tests = _test_label(tree, PurePosixPath(name)), cell.check
    else:
        label, tests = f"//cases:{name}", f"*.{cell.check}" if cell.check else "*"
    if tests and not cell.on_host:
        tests += f"/{backend}"
    uncached = "--config=gpu" if backend == "cuda" else "--nocache_test_results"
    command = f"tools/bazel test {uncached} {shlex.quote(label)} --test_filter={shlex.quote(tests or '*')}"
    if cell.status == Status.FLAKY:
        command += f" --runs_per_test={max(repeat, 10)}"
    if not tree.project:
        return command
    ours = shlex.quote(printable(os.path.relpath(tree.root.resolve(), tree.project.resolve())))
    return f"{ours}/{command}" if kind == Kind.OWN_CASE else f"(cd {ours} && {command})"


def _test_label(tree: Tree, program: PurePosixPath) -> str:
    folders = program.parents[:-1]
    package = next((folder for folder in folders if is_bazel_package(tree.root / folder)), folders[-1])
    return f"//{package}:{program.relative_to(package)}"
