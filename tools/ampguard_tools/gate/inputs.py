"""Finds the result files in folders and archives. Whatever cannot be read is refused, which blocks the release."""

import io
import locale
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import libarchive  # type: ignore[import-untyped, unused-ignore]
import msgspec

from .files import UNREADABLE, read_file, read_limited, require
from .result_files import MAX_MESSAGE, add_benchmark, add_xml
from .results import Results, Subject, Trouble
from .tree import Tree

MAX_TOTAL_BYTES = 2 << 30
MAX_ARCHIVE_DEPTH = 3
# A log that was compressed by itself is no archive. A second download of a file may end in a number.
ARCHIVE = re.compile(r"\.(zip|7z|tgz|txz|tbz2?|tzst|tar|(?:tar|xml)\.(?:gz|xz|bz2|zst))(\.\d+)?$", re.IGNORECASE)


def _raise_warning(warning: logging.LogRecord) -> bool:
    raise libarchive.ArchiveError(warning.getMessage())


# libarchive only warns of some damage, such as a wrong checksum in a 7z file.
logging.getLogger("libarchive").addFilter(_raise_warning)


def _is_wanted(path: Path) -> bool:
    suffix = path.suffix.lower()
    is_result = suffix == ".xml" or (suffix == ".json" and path.name.startswith("bench")) or ARCHIVE.search(path.name)
    # macOS puts a ._<name> beside each file that it packs.
    return bool(is_result) and not path.name.startswith("._")


def _archive_format(path: Path) -> str | None:
    ending = ARCHIVE.search(path.name)
    return ending and {"zip": "zip", "7z": "7zip"}.get(ending[1].lower(), "tar")


class _Reader:
    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.results = Results({name: Subject(kind) for name, kind in tree.subjects.items()})
        self.files = 0
        self.total_bytes = 0

    @contextmanager
    def refusing(self, path: Path) -> Iterator[None]:
        try:
            yield
        except UNREADABLE as error:
            self.results.refused.append(Trouble(str(path), str(error)[:MAX_MESSAGE]))

    def read_place(self, place: Path, open_folders: tuple[Path, ...] = ()) -> None:
        before = (self.files, len(self.results.refused))
        with self.refusing(place):
            if place.is_dir():
                self.read_folder(place, open_folders)
            elif (kind := _archive_format(place)) and place.is_file():
                with place.open("rb") as file:
                    self.read_archive(place, file, kind, 1)
            else:
                self.add(place, self.counted(read_file(place)))
            # Bazel keeps the ranks' logs in outputs.zip.
            may_hold_none = open_folders and place.name == "outputs.zip"
            require(may_hold_none or (self.files, len(self.results.refused)) != before, "it holds no result files")

    def read_folder(self, folder: Path, open_folders: tuple[Path, ...]) -> None:
        # A link may lead back up.
        if folder.resolve() in open_folders:
            return
        for path in sorted(folder.iterdir()):
            if path.is_dir():
                self.read_folder(path, (*open_folders, folder.resolve()))
            # A link that leads nowhere may have been a runner.
            elif _is_wanted(path) or not path.exists():
                self.read_place(path, (*open_folders, folder))
            elif path.suffix == ".log" and not open_folders:
                self.results.logs.append(path)

    def read_archive(self, path: Path, file: BinaryIO, kind: str, depth: int) -> None:
        """Reads in memory, so that nothing from an archive is ever written to disk."""
        require(depth <= MAX_ARCHIVE_DEPTH, "its archives are nested too deeply")
        try:
            with libarchive.stream_reader(file, kind) as entries:
                for entry in entries:
                    require(entry.pathname, "a name in it cannot be read")
                    name = Path(f"{path}/{os.fsdecode(entry.pathname)}")
                    require(not entry.issym or name.suffix.lower() == ".log", f"{name} is a link; pack what it leads to")
                    if not entry.isreg or not _is_wanted(name):
                        continue
                    content = self.counted(read_limited(entry.get_blocks(1 << 16)))
                    if inner_kind := _archive_format(name):
                        self.read_archive(name, io.BytesIO(content), inner_kind, depth + 1)
                    else:
                        self.add(name, content)
        except libarchive.ArchiveError as error:
            raise ValueError(f"the archive cannot be read: {error.msg or 'it is damaged'}") from error

    def counted(self, content: bytes) -> bytes:
        self.total_bytes += len(content)
        require(self.total_bytes <= MAX_TOTAL_BYTES, "the results are over the limit of 2 GiB in all")
        return content

    def add(self, file: Path, content: bytes) -> None:
        self.files += 1
        with self.refusing(file):
            if file.suffix.lower() == ".json":
                add_benchmark(self.results, self.tree, content)
            else:
                add_xml(self.results, self.tree, file, content)


def read_results(tree: Tree, places: list[Path]) -> Results:
    """Each place is a folder, an archive or one file."""
    # libarchive gives names in the locale's encoding.
    locale.setlocale(locale.LC_CTYPE, "C.UTF-8")
    reader = _Reader(tree)
    for place in places:
        if os.path.exists(place):
            reader.results.logs.append(place)
        reader.read_place(place)
    _complete_environments(reader.results)
    return reader.results


def _complete_environments(results: Results) -> None:
    """The kernels' tests link no LibTorch, so they take the version of their runner's other results."""
    versions: dict[Path, str] = {}
    for outcome in results.all_outcomes():
        versions[outcome.runner] = versions.get(outcome.runner) or outcome.environment.libtorch
    for outcome in results.all_outcomes():
        if not outcome.environment.libtorch:
            outcome.environment = msgspec.structs.replace(outcome.environment, libtorch=versions[outcome.runner])
