"""The options that tools/matrix and tools/bisect share."""

import argparse
from pathlib import Path

from ..commands import CannotRun
from ..gate.gpu import gpu_obstacle
from .workspace import Workspace


def add_shared_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--project", type=Path, metavar="FOLDER", help="take this project's cases in place of ampguard's")
    parser.add_argument("--cuda", action="store_true", help="run on cuda too; this has never been tried on a GPU")
    parser.add_argument("--fresh", action="store_true", help="run each case again, even if its outcome on a release is kept")


def workspace_for(options: argparse.Namespace, root: Path) -> Workspace:
    """Also refuses --cuda on a machine with no GPU, before anything is downloaded."""
    if options.cuda and (obstacle := gpu_obstacle()):
        raise CannotRun(obstacle)
    project = options.project and options.project.resolve()
    return Workspace(root, None if project == root else project)
