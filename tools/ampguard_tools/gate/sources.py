"""The files of ampguard, or of a project, that results are built from, each with its SHA-256."""

import hashlib
import os
import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from .files import decode, require
from .text import printable

# Hashes map paths, which start from the root of ampguard or of the project, to the SHA-256 of each file.
Hashes = dict[str, str]


@dataclass
class Sources:
    folder: Path
    # These are the files of the digests and of the cases, and the data that results have named so far.
    files: Hashes = field(default_factory=dict)

    def add_digest(self, script: Path, *options: str) -> str:
        """Takes in the files that tools/build/source_digest lists, and returns their digest."""
        done = subprocess.run([script, "--list", *options], cwd=self.folder, capture_output=True, check=False)
        problem = f"cannot work out the digest of the sources in {self.folder}: {decode(done.stderr).strip()}"
        require(done.returncode == 0, problem)
        for found, name in re.findall(rb"^\\?(\w{64})  (?:\./)?(.*)$", done.stdout, re.MULTILINE):
            # sha256sum escapes a backslash and a line's end in a name.
            path = re.sub(rb"\\(.)", lambda escape: {b"n": b"\n", b"r": b"\r"}.get(escape[1], escape[1]), name)
            self.files[printable(os.fsdecode(path))] = found.decode()
        return hashlib.sha256(done.stdout).hexdigest()

    def add(self, file: Path) -> str:
        """Returns the name under which `files` has it."""
        path = printable(file.relative_to(self.folder))
        self.files[path] = self.files.get(path) or _hash_of(file)
        return path

    def hash_of(self, path: str) -> str:
        """Returns nothing if there is no such file. A path that leads out of the folder is never read."""
        if path in self.files:
            return self.files[path]
        is_inside = not path.startswith("/") and ".." not in PurePosixPath(path).parts
        return _hash_of(self.folder / path) if is_inside and os.path.isfile(self.folder / path) else ""

    def require_current(self, listed: Hashes, needed: set[str]) -> None:
        """Holds the files that a result lists to those in the folder."""
        stale = "it was built from other sources"
        for path, then in sorted(listed.items()):
            now = self.hash_of(path)
            require(now, f"{stale}: {path} is not in this tree")
            self.files[path] = now
            require(now == then, f"{stale}: {path} has changed since")
        for path in sorted(needed - listed.keys()):
            raise ValueError(f"{stale}: {path} was not among them")

    def changed_since(self, earlier: Hashes) -> dict[str, str]:
        """Maps each file that differs to "added", "changed" or "removed"."""
        now = {path: self.hash_of(path) for path in sorted(earlier.keys() | self.files.keys())}
        return {
            path: "added" if path not in earlier else "changed" if found else "removed"
            for path, found in now.items()
            if found != earlier.get(path)
        }


def _hash_of(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
