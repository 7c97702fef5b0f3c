"""Writes docs/suite/case_list.md from what the cases say of themselves."""

import difflib
import sys

from .commands import BAZEL, QUIET_BAZEL, ROOT, CheckFailed, exit_with, output_of, parser_for

PAGE = "docs/suite/case_list.md"


def main(arguments: list[str]) -> None:
    parser = parser_for("tools/case_list", __doc__)
    parser.add_argument("--check", action="store_true", help="only say whether the page is current")
    options = parser.parse_args(arguments)
    current = output_of(BAZEL, "run", *QUIET_BAZEL, "//cases:list", folder=ROOT) + "\n"
    if not options.check:
        (ROOT / PAGE).write_text(current, encoding="utf-8")
    elif (written := (ROOT / PAGE).read_text(encoding="utf-8-sig")) != current:
        sys.stdout.writelines(
            difflib.unified_diff(written.splitlines(True), current.splitlines(True), PAGE, "the cases", n=0)
        )
        raise CheckFailed(f"{PAGE} is out of date; run tools/case_list")


if __name__ == "__main__":
    exit_with(main)
