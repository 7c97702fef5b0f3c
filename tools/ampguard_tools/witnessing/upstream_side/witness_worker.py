"""Usage: witness_worker.py SCRIPT OUTPUT. Runs each check of a script in processes of its own, in upstream's Python."""

from __future__ import annotations

import json
import multiprocessing
import os
import runpy
import sys
import tempfile
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from witness import CHECKS, Check, Run

LONGEST_CHECK_SECONDS = 900


def outcome_of(check: Check, run: Run) -> dict[str, Any]:
    outcome: dict[str, Any] = {"shows": False, "error": "", "hung": False, "observed": run.observed}
    try:
        outcome["shows"] = bool(check.scenario(run)) and not check.error and not check.hangs
    except Exception as error:  # noqa: BLE001 - upstream's symptom can be of any type
        message = str(error)
        # Gloo's timeout reaches Python as a RuntimeError with no fields, as its other errors do, so only its text tells.
        if check.hangs and "timed out" in message.lower():
            outcome.update(shows=True, hung=True)
        elif check.error and check.error in message:
            # The rest of a message may name addresses and paths, which differ from run to run.
            outcome.update(shows=True, error=check.error)
        else:
            outcome["failure"] = traceback.format_exc()
    return outcome


def run_rank(check: Check, run: Run, parent: Connection) -> None:
    os.chdir(run.folder)
    if check.ranks > 1:
        os.environ.update(RANK=str(run.rank), LOCAL_RANK=str(run.rank), WORLD_SIZE=str(run.size))
        os.environ.update(LOCAL_WORLD_SIZE=str(run.size), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    parent.send(outcome_of(check, run))
    # A rank that left now would close its connections, and turn another's endless wait into an error.
    parent.recv()


def run_check(check: Check) -> list[dict[str, Any]]:
    forking = multiprocessing.get_context("fork")
    ranks = []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(check.ranks):
                ours, theirs = forking.Pipe()
                process = forking.Process(target=run_rank, args=(check, Run(Path(folder), rank, check.ranks), theirs))
                process.start()
                theirs.close()
                ranks.append((process, ours))
            if not all(pipe.poll(LONGEST_CHECK_SECONDS) for _, pipe in ranks):
                sys.exit(f"check '{check.name}' did not end in {LONGEST_CHECK_SECONDS} s")
            outcomes = [pipe.recv() for _, pipe in ranks]
        except EOFError:
            sys.exit(f"a process of check '{check.name}' crashed")
        finally:
            for process, _ in ranks:
                process.kill()
                process.join()
    for outcome in outcomes:
        if "failure" in outcome:
            sys.exit(f"check '{check.name}' failed with something other than its symptom:\n{outcome['failure']}")
    return outcomes


if __name__ == "__main__":
    runpy.run_path(sys.argv[1], run_name="witness_script")
    if not CHECKS:
        sys.exit("the script has no @check")
    Path(sys.argv[2]).write_text(json.dumps({check.name: run_check(check) for check in CHECKS}))
