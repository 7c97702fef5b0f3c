"""Drives `git bisect` in a clone of ampguard, so that the user's checkout stays as it is."""

import os
import shutil
import subprocess
from pathlib import Path

from ..commands import CannotRun


def _git(folder: Path, *arguments: str | Path, allowed: tuple[int, ...] = (0,)) -> str:
    # Inside a hook or a rebase, these variables would aim git at the user's repository from any folder.
    aimed = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")
    variables = {name: value for name, value in os.environ.items() if name not in aimed}
    done = subprocess.run(["git", *arguments], cwd=folder, env=variables, capture_output=True, check=False)
    if done.returncode not in allowed:
        raise CannotRun(f"git {arguments[0]} failed in {folder}: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout).strip()


def commits_named(root: Path, text: str) -> tuple[str, str]:
    """Returns the two ends of GOOD..BAD, where BAD is HEAD if it is left out."""
    first, _, last = text.partition("..")
    ends = []
    for name in (first, last or "HEAD"):
        ends.append(_git(root, "rev-parse", "--verify", "-q", "--end-of-options", f"{name}^{{commit}}", allowed=(0, 1)))
        if not ends[-1]:
            raise CannotRun(f"{root} has no commit {name!r}")
    good, bad = ends
    if good == bad or _git(root, "rev-list", "-1", good, "--not", bad):
        raise CannotRun(f"the good commit, {first}, has to be an ancestor of the bad one, {last or 'HEAD'}")
    return good, bad


class Clone:
    def __init__(self, root: Path, folder: Path) -> None:
        self.root = root
        self.folder = folder
        _git(root, "clone", "--quiet", "--shared", "--no-checkout", root, folder)

    def title(self, commit: str) -> str:
        return _git(self.folder, "log", "-1", "--no-show-signature", "--format=%h %s", commit)

    def changes_case(self, commit: str, case: str) -> bool:
        return bool(_git(self.folder, "diff", "--name-only", f"{commit}^", commit, "--", f"cases/{case}.*"))

    def check_out(self, commit: str) -> None:
        _git(self.folder, "checkout", "--quiet", "--force", "--detach", commit)
        _git(self.folder, "clean", "-fdxq")
        if (self.root / "user.bazelrc").exists():
            shutil.copy(self.root / "user.bazelrc", self.folder)

    def has_case(self, case: str) -> bool:
        return (self.folder / f"cases/{case}.cc").exists()

    def copy_case(self, case: str) -> None:
        """Puts the working tree's files of a case, and its family's headers, in place of the commit's."""
        family, _, name = case.partition("/")
        source, target = self.root / "cases" / family, self.folder / "cases" / family
        target.mkdir(parents=True, exist_ok=True)
        for file in target.glob(f"{name}.*"):
            file.unlink()
        for file in [*source.glob(f"{name}.*"), *source.glob("*.h")]:
            shutil.copy(file, target)

    def start(self, good: str, bad: str) -> None:
        _git(self.folder, "bisect", "start", "--no-checkout", bad, good)

    def next_commit(self) -> str:
        return _git(self.folder, "rev-parse", "BISECT_HEAD")

    def mark(self, commit: str, word: str) -> None:
        # git ends with 2 when only skipped commits are left.
        _git(self.folder, "bisect", word, commit, allowed=(0, 2))

    def suspects(self) -> list[str]:
        """Returns the commits that may still be the first bad one, oldest first. The last is known to be bad."""
        limits = ("refs/bisect/bad", "--not", "--glob=refs/bisect/good-*")
        return _git(self.folder, "rev-list", "--topo-order", "--reverse", *limits).split()
