"""Runs clang-format, buildifier, shellcheck, actionlint, ruff, mypy, the project's own rules and clang-tidy.

Any warning is an error. clang-tidy takes the files that changed since they last passed on this machine.
"""

import os
import re
import sys
from fnmatch import fnmatch
from pathlib import Path

from . import tidy
from .commands import ROOT, cache, exit_with, installed, parser_for, path_with, succeeds, tree_files

PRIVATE_INTERFACE = re.compile(
    r"unsafeGet|(\.|->|::)_[a-z]|(impl|detail)::|variable_data|csrc/(jit|autograd/(function|utils))"
)
SHELL_SCRIPT = re.compile(rb"#!.*\b(ba)?sh\b|# shellcheck shell=")
LONGEST_SHELL = 500


def matching(files: list[str], *patterns: str) -> list[str]:
    """As in git's patterns, a star matches slashes too."""
    return [file for file in files if any(fnmatch(file, pattern) for pattern in patterns)]


def shell_scripts(root: Path, files: list[str]) -> list[str]:
    return [file for file in files if file.endswith(".sh") or SHELL_SCRIPT.match((root / file).read_bytes())]


def private_interfaces(root: Path, files: list[str]) -> list[str]:
    exempt = matching(files, "*libtorch_private*", "*_test.cc", "lib/testing/*")
    return [
        f"{file}:{number}: LibTorch's private interfaces belong in lib/core/internal/libtorch_private.h: {line.strip()}"
        for file in matching(files, "lib/*.cc", "lib/*.h")
        if file not in exempt
        for number, line in enumerate((root / file).read_text(encoding="utf-8").splitlines(), start=1)
        if PRIVATE_INTERFACE.search(line)
    ]


def headers_with_one_name(files: list[str]) -> list[str]:
    by_name: dict[str, list[str]] = {}
    for file in files:
        if re.fullmatch(r"(lib|kernels|harness|simulator)/.*\.(h|cuh)", file):
            by_name.setdefault(Path(file).name, []).append(file)
    return [f"{' and '.join(headers)} have one name; rename all but one" for headers in by_name.values() if len(headers) > 1]


def too_much_shell(root: Path, files: list[str]) -> list[str]:
    lines = sum((root / script).read_bytes().count(b"\n") for script in shell_scripts(root, files))
    advice = "shell only finds or installs things, and the rest goes into tools/ampguard_tools"
    return (
        [f"there are {lines} lines of shell, and the limit is {LONGEST_SHELL}: {advice}"] if lines >= LONGEST_SHELL else []
    )


def linters(files: list[str], fix: bool) -> list[list[str]]:
    cpp = [file for file in files if file.endswith(tidy.CPP_ENDINGS)]
    starlark = matching(files, "*.bzl", "*BUILD", "*WORKSPACE", "*MODULE.bazel")
    python = matching(files, "*.py")
    sources = [file for file in python if not file.endswith(("_test.py", "conftest.py"))]
    package = matching(sources, "tools/ampguard_tools/*")
    others = [file for file in sources if file not in package or file.endswith("/upstream_side/witness.py")]
    mypy = ["mypy", "--no-error-summary", "--no-namespace-packages", f"--python-executable={sys.executable}"]
    return [
        *([["clang-format", "-i", *cpp], ["buildifier", "--lint=fix", *starlark]] if fix else []),
        ["clang-format", "--dry-run", "--Werror", *cpp],
        ["buildifier", "--mode=check", "--lint=warn", *starlark],
        ["shellcheck", "--external-sources", *shell_scripts(ROOT, files)],
        ["actionlint", *matching(files, ".github/workflows/*")],
        ["ruff", "check", "--quiet", "--no-cache", *python, "tools/offline/run"],
        [*mypy, f"--cache-dir={cache()}/mypy/package", "--strict", *package],
        # The other scripts call PyTorch and its relatives, which are not installed here, so their types count as unknown.
        [*mypy, f"--cache-dir={cache()}/mypy/others", "--disallow-untyped-defs", "--ignore-missing-imports", *others],
    ]


def main(arguments: list[str]) -> int:
    parser = parser_for("tools/lint", __doc__)
    tidy.add_scope_options(parser)
    parser.add_argument("--fix", action="store_true", help="rewrite files with clang-format and buildifier")
    parser.add_argument("--no-tidy", action="store_true", help="run only the quick linters")
    options = parser.parse_args(arguments)
    os.environ["PATH"] = path_with(installed("lint") / "bin")
    # mypy would otherwise take the package for an installed one, and keep quiet about its errors.
    os.environ.pop("PYTHONPATH", None)

    files = tree_files(ROOT)
    passed = [succeeds(*command, folder=ROOT) for command in linters(files, options.fix)]
    complaints = private_interfaces(ROOT, files) + headers_with_one_name(files) + too_much_shell(ROOT, files)
    for complaint in complaints:
        print(f"lint: {complaint}", flush=True)
    passed.append(options.no_tidy or tidy.passes(ROOT, options.all, options.since))
    if complaints or not all(passed):
        return 1
    print("lint: clean")
    return 0


if __name__ == "__main__":
    exit_with(main)
