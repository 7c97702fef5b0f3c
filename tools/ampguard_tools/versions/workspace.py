"""The checkout whose cases are run: which cases it has, and whether it has changed."""

import hashlib
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from ..commands import CannotRun, output_of


@dataclass(frozen=True)
class Workspace:
    ampguard: Path
    project: Path | None = None

    def __post_init__(self) -> None:
        if self.project and not any(
            (self.project / name).is_file() for name in ("MODULE.bazel", "WORKSPACE", "WORKSPACE.bazel")
        ):
            raise CannotRun(f"{self.project} has no MODULE.bazel or WORKSPACE, and this command builds with Bazel")

    @property
    def folder(self) -> Path:
        return self.project or self.ampguard

    def cases(self, names: list[str]) -> list[str]:
        """Returns the named cases and those of the named families, or with no names all cases."""
        known = sorted(
            f"{source.parent.name}/{source.stem}"
            for source in self.folder.glob("cases/*/*.cc")
            # A folder with a BUILD file is shared code, and <name>.<topic>.cc belongs to <name>.
            if "." not in source.stem and not any((source.parent / name).exists() for name in ("BUILD", "BUILD.bazel"))
        )
        if not known:
            raise CannotRun(f"there are no cases in {self.folder / 'cases'}")
        for name in names:
            if not any(name in (case, case.partition("/")[0]) for case in known):
                raise CannotRun(f"{self.folder / 'cases'} has no case or family {name!r}; name a case as FAMILY/NAME")
        return [case for case in known if not names or case in names or case.partition("/")[0] in names]

    def state(self) -> str:
        """Returns a digest of the sources, of all that git tracks but the manual, and of all under cases/."""
        digest = hashlib.sha256()
        for folder, options in [(self.ampguard, []), *([(self.project, ["--own"])] if self.project else [])]:
            digest.update(output_of(self.ampguard / "tools/build/source_digest", *options, folder=folder).encode())
            # A folder that is no repository lists nothing here.
            tracked = subprocess.run(["git", "ls-files", "-z"], cwd=folder, capture_output=True, check=False).stdout
            files = {folder / name for name in os.fsdecode(tracked).split("\0") if not name.endswith(".md")}
            for file in sorted(filter(Path.is_file, files | set(folder.glob("cases/**/[!.]*")))):
                digest.update(os.fsencode(file.relative_to(folder)) + hashlib.sha256(file.read_bytes()).digest())
        return digest.hexdigest()
