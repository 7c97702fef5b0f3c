"""Runs `bazel test` in a fresh clone of the last commit, without tools/bazel.

It takes the Bazel of .bazelversion and the machine's own compiler.
"""

import argparse
import os

from ..commands import ROOT, CheckFailed, exit_with, installed, output_of, parser_for, run, scratch_folder


def main(arguments: list[str]) -> None:
    parser = parser_for("tools/consumer/plain_command", __doc__)
    parser.add_argument("targets", metavar="TARGET", nargs=argparse.REMAINDER)
    targets = parser.parse_args(arguments).targets
    bazel = installed("bazel") / "bin/bazel"
    os.environ["JAVA_HOME"] = str(installed("bazel") / "lib/jvm")
    os.environ.pop("CC", None)
    if not output_of(bazel, "--version").startswith(f"bazel {(ROOT / '.bazelversion').read_text().strip()}"):
        raise CheckFailed(".bazelversion and tools/env/bazel.yml disagree")
    with scratch_folder() as clone:
        run("git", "clone", "--quiet", ROOT, clone)
        try:
            run(bazel, "test", *targets, folder=clone)
        finally:
            run(bazel, "clean", "--expunge", folder=clone)


if __name__ == "__main__":
    exit_with(main)
