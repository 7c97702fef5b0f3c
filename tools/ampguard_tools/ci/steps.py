"""Runs the steps of CI, some of them in the background, and says how many seconds each took."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from ..commands import CheckFailed

Command = Sequence[str | Path]


class Steps:
    """The first step that fails ends the run. If it is in the background, the foreground's current step finishes first."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.started = time.monotonic()
        self.seconds: list[tuple[float, str]] = []
        self._lanes: list[Future[None]] = []
        self._pool = ThreadPoolExecutor()
        self._lock = threading.Lock()
        self._in_background: set[subprocess.Popen[bytes]] = set()
        self._has_ended = False

    def _say(self, text: str) -> None:
        print(f"== [{time.monotonic() - self.started:.0f}s] {text}", flush=True)

    def _timed(self, name: str, status_of: Callable[[], int]) -> None:
        self._say(name)
        began = time.monotonic()
        status = status_of()
        self.seconds.append((seconds := time.monotonic() - began, name))
        if status != 0:
            raise CheckFailed(f"this step ended with status {status}: {name}")
        self._say(f"passed in {seconds:.0f} s: {name}")

    def run(self, *command: str | Path) -> None:
        for lane in self._lanes:
            if lane.done():
                lane.result()
        self._timed(shlex.join(map(str, command)), lambda: subprocess.call(command, cwd=self.folder))

    def _status_in_background(self, command: Command) -> int:
        """Prints the command's output only if it fails, so that it is not mixed with the foreground's."""
        with tempfile.TemporaryFile() as log:
            with self._lock:
                if self._has_ended:
                    return 1
                process = subprocess.Popen(
                    command, cwd=self.folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
                )
                self._in_background.add(process)
            status = process.wait()
            with self._lock:
                self._in_background.remove(process)
                if status != 0 and not self._has_ended:
                    log.seek(0)
                    sys.stdout.write(log.read().decode(errors="replace"))
        return status

    def start_lane(self, commands: Iterable[Command]) -> None:
        """Runs the commands one after another in the background."""

        def run_one(command: Command) -> None:
            self._timed(f"{shlex.join(map(str, command))} &", lambda: self._status_in_background(command))

        def run_all() -> None:
            for command in commands:
                run_one(command)

        self._lanes.append(self._pool.submit(run_all))

    def wait_for_lanes(self) -> None:
        for lane in self._lanes:
            lane.result()

    def end(self) -> None:
        with self._lock:
            self._has_ended = True
            for process in self._in_background:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGTERM)
        self._pool.shutdown()
        self._say("These steps took longest. Those with & ran in the background.")
        for seconds, name in sorted(self.seconds, reverse=True)[:12]:
            print(f"{seconds:6.0f} s  {name[:110]}", flush=True)


@contextlib.contextmanager
def steps_in(folder: Path) -> Iterator[Steps]:
    steps = Steps(folder)
    try:
        yield steps
        steps.wait_for_lanes()
    finally:
        steps.end()
