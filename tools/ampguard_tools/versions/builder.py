"""Builds and runs cases with Bazel, apart from the user's own output base, links and disk cache."""

import fcntl
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..commands import CannotRun, cache, run
from .outcomes import Outcome, read_outcomes
from .releases import Release, install
from .workspace import Workspace

# Bazel ends with one of these if all passed, if something was not built, if a test failed, or if no test was left to run.
RAN_TO_THE_END = (0, 1, 3, 4)


def say(text: str) -> None:
    print(f"ampguard: {text}", file=sys.stderr, flush=True)


@dataclass(frozen=True)
class Builder:
    folder: Path

    @property
    def output_base(self) -> Path:
        return self.folder / "bazel"

    def test(self, workspace: Workspace, cases: list[str], release: Release | None, cuda: bool) -> dict[str, list[Outcome]]:
        """Runs `cuda` alone, or else the other back ends. With no release, it takes the workspace's usual LibTorch."""
        variables = {"LIBTORCH_ROOT": str(install(release, cuda))} if release else {}
        events = self.folder / "build_events.jsonl"
        events.unlink(missing_ok=True)
        # With --batch no server outlives the command, so the next one may come from another workspace or Bazel.
        command = [str(workspace.ampguard / "tools/bazel"), "--batch", f"--output_base={self.output_base}", "test"]
        command += ["--disk_cache=", "--experimental_convenience_symlinks=ignore", f"--build_event_json_file={events}"]
        command += ["--keep_going", "--nocache_test_results", "--flaky_test_attempts=1", "--runs_per_test=1"]
        command += ["--color=no", "--show_result=0", "--test_summary=terse"]
        command += ["--config=gpu", "--test_filter=*/cuda"] if cuda else ["--test_filter=-*/cuda"]
        # Another LibTorch's headers bring other warnings, and a warning says nothing of a case.
        command.append("--cxxopt=-Wno-error")
        # Early commits lack this option, and as a dependency the library is compiled that way without it.
        if not workspace.project and '"unity"' in _text_of(workspace.ampguard / "BUILD"):
            command.append("--//:unity")
        command += [f"//cases:{case}" for case in cases]
        done = subprocess.run(command, cwd=workspace.folder, env=os.environ | variables, stdout=2, check=False)
        if done.returncode not in RAN_TO_THE_END or not events.exists():
            raise CannotRun(f"Bazel ended with status {done.returncode} before it had tried the cases; its output says why")
        return read_outcomes(events, cases, cuda, release)


def _text_of(file: Path) -> str:
    return file.read_text("utf-8") if file.exists() else ""


@contextmanager
def separate_builder() -> Iterator[Builder]:
    """The output base is deleted at the end, unless the command is cut short, so that the next one goes on from there."""
    builder = Builder(cache() / "versions")
    builder.folder.mkdir(parents=True, exist_ok=True)
    with (builder.folder / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say("waiting for another tools/matrix or tools/bisect to end")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield builder
        # `bazel clean` would delete the user's links, such as bazel-bin, too.
        if builder.output_base.exists():
            run("chmod", "-R", "u+w", builder.output_base)
            shutil.rmtree(builder.output_base)
