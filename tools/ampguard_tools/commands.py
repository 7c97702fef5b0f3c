"""What all commands share: the checkout, the pinned environments, starting programs, and ending with a clear error."""

import argparse
import functools
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parents[2]
BAZEL = ROOT / "tools/bazel"
QUIET_BAZEL = ("--ui_event_filters=-info", "--show_result=0")


class CannotRun(Exception):
    """The command cannot do its job, for the cause that the message names. The exit status is 2."""


class CheckFailed(Exception):
    """The command has done its job, and has found what the message says. The exit status is 1."""


def run(*command: str | Path, folder: Path | None = None, variables: Mapping[str, str] | None = None) -> None:
    subprocess.run(command, cwd=folder, env={**os.environ, **(variables or {})}, check=True)


def succeeds(*command: str | Path, folder: Path | None = None) -> bool:
    return subprocess.run(command, cwd=folder, check=False).returncode == 0


def output_of(*command: str | Path, folder: Path | None = None) -> str:
    return os.fsdecode(subprocess.check_output(command, cwd=folder)).removesuffix("\n")


@functools.cache
def installed(name: str) -> Path:
    """Returns the prefix of tools/env/NAME.yml, which is installed first unless the cache has it."""
    return Path(output_of(ROOT / "tools/env/install", name))


def cache() -> Path:
    """Returns the user's cache. tools/env/common.sh decides where that is, and each prefix lies in its folder envs."""
    return installed("python").parents[1]


def path_with(*folders: Path) -> str:
    return os.pathsep.join([*map(str, folders), os.environ["PATH"]])


def tree_files(root: Path) -> list[str]:
    """Returns the files of the working tree that git does not ignore, whether or not they are committed."""
    names = output_of("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", folder=root).split("\0")
    return sorted({name for name in names if (root / name).is_file()})


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="ampguard-") as folder:
        yield Path(folder)


def parser_for(command: str, description: str | None) -> argparse.ArgumentParser:
    layout = argparse.RawDescriptionHelpFormatter
    return argparse.ArgumentParser(prog=command, description=description, formatter_class=layout, allow_abbrev=False)


def status_of(main: Callable[[], int | None]) -> int:
    """Calls `main`, and turns each error that a user can cause into one line and an exit status."""
    try:
        return main() or 0
    except (CannotRun, CheckFailed, OSError) as error:
        print(f"ampguard: {error}", file=sys.stderr)
        return 1 if isinstance(error, CheckFailed) else 2
    except subprocess.CalledProcessError as error:
        print(f"ampguard: this ended with status {error.returncode}: {shlex.join(map(str, error.cmd))}", file=sys.stderr)
        return max(error.returncode, 1)


def exit_with(main: Callable[[list[str]], int | None]) -> NoReturn:
    # SIGTERM then unwinds the stack as Ctrl-C does, so that scratch folders and Bazel servers are cleaned up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(status_of(lambda: main(sys.argv[1:])))
    except KeyboardInterrupt:
        sys.exit(130)
