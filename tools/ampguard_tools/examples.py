"""Puts the examples of headers and pages into a C++ source, so that they are compiled and run.

The arguments are TEMPLATE FILE..., and the source is printed. Each line "EXAMPLE <file>" of the template gives way to that
file's next example, and "EXAMPLE <file> N" to its Nth. An example is an indented block in a header's opening comment, or a
cpp block of a page. It is an error if a file has more examples than the template uses.
"""

import itertools
import re
import sys
from collections import Counter
from pathlib import Path

from .commands import CheckFailed, exit_with
from .markdown import blocks_of


def examples_in(file: Path) -> list[str]:
    if file.suffix == ".md":
        return [block.text for block in blocks_of(file) if block.language == "cpp"]
    lines = file.read_text(encoding="utf-8-sig").splitlines(keepends=True)
    opening = "".join(itertools.takewhile(lambda line: line.startswith("//"), lines))
    return [re.sub(r"(?m)^//   ", "", block) for block in re.findall(r"(?m)(?:^//   .*\n)+", opening)]


def filled_in(template: str, examples: dict[str, list[str]]) -> str:
    used: Counter[str] = Counter()

    def example_for(line: re.Match[str]) -> str:
        file = line[1]
        used[file] += 1
        number = int(line[2] or used[file])
        if number < 1 or max(number, used[file]) > len(examples.get(file, [])):
            raise CheckFailed(f"{file} has no example number {max(number, used[file])}")
        return examples[file][number - 1]

    source = re.sub(r"(?m)^ *EXAMPLE +(\S+)(?: +(\d+))? *\n", example_for, template)
    if left_out := [file for file, each in examples.items() if used[file] < len(each)]:
        raise CheckFailed(f"these have an example that is not run: {', '.join(left_out)}")
    return source


def main(arguments: list[str]) -> None:
    template, *files = arguments
    examples = {file: examples_in(Path(file)) for file in files}
    sys.stdout.buffer.write(filled_in(Path(template).read_text(encoding="utf-8-sig"), examples).encode())


if __name__ == "__main__":
    exit_with(main)
