"""Runs the working tree's cases on a release, and keeps their outcomes so that no case runs twice on the same files."""

import hashlib
import json
import os
import platform

from ..commands import CannotRun
from ..gate.text import counted
from .builder import Builder, say
from .outcomes import UNFINISHED, Outcome
from .releases import Release
from .workspace import Workspace

BUILD_VARIABLES = ("CC", "AMPGUARD_MPI_ROOT", "AMPGUARD_CUDA_ROOT", "CUDA_VISIBLE_DEVICES")


class Summaries:
    def __init__(self, builder: Builder, workspace: Workspace, fresh: bool) -> None:
        self.builder = builder
        self.workspace = workspace
        self.fresh = fresh
        self.state = workspace.state()
        # Machines that share a home folder may have other processors, and so other results.
        key = repr([self.state, platform.node(), *map(os.environ.get, BUILD_VARIABLES)])
        self.folder = builder.folder / "results" / hashlib.sha256(key.encode()).hexdigest()[:16]

    def outcomes(self, cases: list[str], release: Release, cuda: bool) -> list[Outcome]:
        return self._of_one_build(cases, release, False) + (self._of_one_build(cases, release, True) if cuda else [])

    def _of_one_build(self, cases: list[str], release: Release, cuda: bool) -> list[Outcome]:
        file = self.folder / f"{release}{'-cuda' if cuda else ''}.json"
        try:
            known = {case: [Outcome(*row) for row in rows] for case, rows in json.loads(file.read_bytes()).items()}
        except (FileNotFoundError, ValueError):
            # A run that was killed can leave half a file.
            known = {}
        wanted = [case for case in cases if self.fresh or case not in known]
        kept = f", and {len(cases) - len(wanted)} kept from an earlier run" if wanted != cases else ""
        say(f"LibTorch {release}{' on cuda' if cuda else ''}: {counted(len(wanted), 'case')} to run{kept}")
        if wanted:
            known |= self.builder.test(self.workspace, wanted, release, cuda)
            if self.workspace.state() != self.state:
                raise CannotRun("the tree has changed during the run, so the releases cannot be compared; use a clone")
            finished = {case: rows for case, rows in known.items() if not any(row.status in UNFINISHED for row in rows)}
            self.folder.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(finished), "utf-8")
        return [outcome for case in cases for outcome in known[case]]
