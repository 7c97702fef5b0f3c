"""Downloads the verdicts of the last ten GitHub releases, and prints the gate's arguments for them, one a line.

It prints nothing only if there has been no release. Anything else that keeps it from a verdict is an error.
"""

import argparse
import subprocess
import sys
from pathlib import Path


def _gh(*arguments: str) -> str:
    return subprocess.run(["gh", "release", *arguments], stdout=subprocess.PIPE, text=True, check=True).stdout


def fetch(folder: Path) -> list[str]:
    tags = _gh("list", "--limit", "10", "--exclude-drafts", "--json", "tagName", "--jq", ".[].tagName").split()
    files = [str(folder / f"{number}.json") for number in range(1, len(tags) + 1)]
    folder.mkdir(parents=True, exist_ok=True)
    for tag, file in zip(tags, files):
        _gh("download", tag, "--pattern", "verdict.json", "--output", file, "--clobber")
    return ["--baseline", files[0], "--history", *files] if files else []


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="tools/env/python -m ampguard_tools.gate.fetch_verdicts", description=__doc__)
    parser.add_argument("folder", type=Path)
    try:
        sys.stdout.writelines(f"{argument}\n" for argument in fetch(parser.parse_args(arguments).folder))
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"cannot fetch the earlier verdicts: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
