"""What git knows of the sources. The gate works without git too, and then names no commit."""

import hashlib
import io
import os
import re
import subprocess
import tarfile
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from .files import decode
from .sources import Hashes, Sources
from .text import printable

UNKNOWN = "unknown"
WITH_CHANGES = " with changes"


@dataclass
class Checkout:
    commit: str = UNKNOWN
    # These sources ought to be in git, and are not.
    forgotten: list[str] = field(default_factory=list)


def _git(folder: Path, *arguments: str) -> bytes | None:
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=False)
    except FileNotFoundError:
        return None
    return done.stdout if done.returncode == 0 else None


def _paths(output: bytes | None) -> set[str]:
    return {printable(os.fsdecode(path)) for path in (output or b"").split(b"\0") if path}


def _is_under(path: str, places: set[str]) -> bool:
    """git names a submodule, another repository or a linked folder, and not the files in it."""
    return path in places or any(str(folder) in places for folder in PurePosixPath(path).parents)


def checkout_of(sources: Sources) -> Checkout:
    folder = sources.folder
    head = _git(folder, "rev-parse", "--verify", "HEAD")
    tracked = _paths(_git(folder, "ls-files", "-z")) if head else set()
    # The commit of a repository says nothing of a tree that was unpacked in one of its ignored folders.
    if not head or (not tracked and _git(folder, "check-ignore", ".")):
        return Checkout()
    untracked = [path for path in sorted(sources.files) if not _is_under(path, tracked)]
    not_ignored = {path.rstrip("/") for path in _paths(_git(folder, "ls-files", "-z", "--others", "--exclude-standard"))}
    # A source such as user.bazelrc is ignored on purpose, but a case's file that is ignored is lost to every other clone.
    forgotten = [path for path in untracked if path.startswith("cases/") or _is_under(path, not_ignored)]
    is_clean = not untracked and _git(folder, "status", "--porcelain", "-uno") == b""
    return Checkout(decode(head).strip() + ("" if is_clean else WITH_CHANGES), forgotten)


def _id_of(commit: str) -> str:
    """A commit comes from a stored verdict, so git is given nothing but a full id."""
    found = re.match("[0-9a-f]{40,64}", commit)
    return found[0] if found else ""


def commits_between(folder: Path, earlier: str, later: str) -> list[str] | None:
    """Returns a line for each commit that only one of the two has, or None if git does not have both."""
    old, new = _id_of(earlier), _id_of(later)
    log = _git(folder, "log", "--no-show-signature", "--format=%m%h %s", f"{old}...{new}", "--") if old and new else None
    if log is None:
        return None
    lines = printable(decode(log)).split("\n")[:-1]
    return [line[1:] + (" (only in the baseline)" if line.startswith("<") else "") for line in lines]


def files_at(sources: Sources, commit: str) -> Hashes | None:
    """Returns the sources as that commit had them, or None if git does not have it."""
    folder, known = sources.folder, _id_of(commit)
    listing = _git(folder, "ls-tree", "-r", "-z", "--name-only", known) if known else None
    kinds = {_kind_of(path) for path in sources.files}
    # A file that is gone was a source if it is a case's, or if there still are sources like it.
    paths = [
        path
        for path in sorted(_paths(listing))
        if path in sources.files or (not (folder / path).exists() and (path.startswith("cases/") or _kind_of(path) in kinds))
    ]
    archive = _git(folder, "--literal-pathspecs", "archive", "--format=tar", known, "--", *paths) if paths else None
    if archive is None:
        return None
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        contents = {member.name: files.extractfile(member) for member in files if member.isfile()}
        return {printable(path): hashlib.sha256(file.read()).hexdigest() for path, file in contents.items() if file}


def _kind_of(path: str) -> tuple[str, str]:
    return path.partition("/")[0], PurePosixPath(path).suffix
