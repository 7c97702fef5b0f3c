"""Runs programs so that none outlives its time limit, the call's deadline, or the runner itself."""

import asyncio
import contextlib
import ctypes
import math
import os
import signal
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

PR_SET_PDEATHSIG = 1
LIBC = ctypes.CDLL(None)


class OutOfTime(Exception):
    """The call's deadline has cut a program off, or has come before it could start."""


class Deadline:
    """The work stops early enough to leave time for ending its programs and for packing."""

    def __init__(self, minutes: float = math.inf) -> None:
        self.reserve = min(20.0, minutes * 60 / 5)
        self.end = time.monotonic() + minutes * 60 - self.reserve

    def has_passed(self) -> bool:
        return time.monotonic() >= self.end


async def end_group(process: asyncio.subprocess.Process, patience: float) -> None:
    # Ninja deletes its half-written files if it is asked first.
    with contextlib.suppress(ProcessLookupError, asyncio.TimeoutError):
        os.killpg(process.pid, signal.SIGTERM)
        await asyncio.wait_for(process.wait(), patience)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    await process.wait()


async def run(
    command: Sequence[str | Path],
    log: Path,
    deadline: Deadline,
    *,
    timeout: float = math.inf,
    folder: Path | None = None,
    environment: Mapping[str, str] | None = None,
) -> int | None:
    """Appends the program's output to `log`. Returns its exit status, or None if it took longer than `timeout`."""
    if deadline.has_passed():
        raise OutOfTime
    # A pipe would stay open for as long as any process that the program left behind.
    with log.open("ab") as output:
        process = await asyncio.create_subprocess_exec(
            # This sets no limit. It passes the signal of the runner's death on to the whole group, and then insists.
            *("timeout", f"--kill-after={deadline.reserve / 2}", "0"),
            *command,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=folder,
            env={**os.environ, **(environment or {})},
            start_new_session=True,
            preexec_fn=lambda: LIBC.prctl(PR_SET_PDEATHSIG, signal.SIGTERM),
        )
    started = time.monotonic()
    try:
        while process.returncode is None and time.monotonic() - started < timeout:
            if deadline.has_passed():
                raise OutOfTime
            await asyncio.sleep(0.02)
        return process.returncode
    finally:
        await end_group(process, deadline.reserve / 2)
