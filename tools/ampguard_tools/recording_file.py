"""Reads the recording of a failure, and writes the copy that a case keeps. docs/library/formats.md has the format."""

import os
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, BinaryIO

import msgspec

from .commands import CannotRun

CONTAINER_VERSION = 2
RECORDING_VERSION = 1
MAX_HEADER_BYTES = 100_000_000
BLOCK_BYTES = 1 << 20
BLANK_CHECKSUM = "0" * 16
# The metadata has this in front of each tensor's name that is not UTF-8.
BYTEWISE = "bytewise:"

Size = Annotated[int, msgspec.Meta(ge=0)]


class Entry(msgspec.Struct):
    dtype: Annotated[str, msgspec.Meta(pattern=r"\A[A-Z0-9_]{1,16}\Z")]
    shape: list[Size]
    data_offsets: tuple[Size, Size]

    @property
    def size(self) -> int:
        return self.data_offsets[1] - self.data_offsets[0]


class Unusable(Exception):
    """The file cannot be used, for the cause that the message names."""


def require(condition: object, cause: str) -> None:
    if not condition:
        raise Unusable(cause)


def crc64() -> Callable[[bytes, int], int]:
    """Returns c10's CRC-64, which has Jones's coefficients. Its second argument is the checksum of the earlier bytes."""
    # The other kinds of case need no checksum, and so do not load this.
    import crcmod  # type: ignore[import-untyped]

    function: Callable[[bytes, int], int] = crcmod.mkCrcFun(0x1AD93D23594C935A9, initCrc=0, rev=True, xorOut=0)
    return function


def header_of(metadata: dict[str, str], entries: dict[str, Entry]) -> bytes:
    text = msgspec.json.encode({"__metadata__": metadata, **entries})
    return text + b" " * (-len(text) % 8)


class RecordingFile:
    """A recording whose checksum and version have been verified. The tensors stay in the file."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        header = self._read_header()
        self._check_checksum(header)
        require("recording" in self._entries, "it is a checkpoint, and not the recording of a failure")
        version = self._count("recording")
        newest = f"this release reads up to version {RECORDING_VERSION}"
        require(version == RECORDING_VERSION, f"it is a recording of version {version}, and {newest}")

        self.step = self._count("step")
        self.failure = self._bytes("failure", "U8")
        self.message = self._bytes("message", "U8")
        self.explanation = self._bytes("explanation", "U8") if "explanation" in self._entries else b""
        # This is the window that a case keeps.
        self._window = "shrunk" if "shrunk/batches" in self._entries else "window"
        self.batches = self._count(f"{self._window}/batches")
        self.is_shrunk = self._window == "shrunk" or self._count("window/is_shrunk") != 0

    def _read_header(self) -> bytes:
        start = self._file.read(8)
        require(start != b"version ", "it is a Git LFS pointer, and the file itself has not been downloaded")
        require(not start.startswith(b"PK\3\4"), "it is a zip archive, as torch.save() writes, and not a safetensors file")
        require(len(start) == 8, "it is truncated")
        length = int.from_bytes(start, "little")
        require(length <= MAX_HEADER_BYTES, "it is corrupt, or not a safetensors file: its header would take over 100 MB")
        header = self._file.read(length)
        require(len(header) == length, "it is truncated")
        try:
            fields = msgspec.json.decode(header.decode(errors="replace"), type=dict[str, object])
            self._metadata = msgspec.convert(fields.pop("__metadata__", None) or {}, dict[str, str])
            entries = msgspec.convert(fields, dict[str, Entry])
        except (msgspec.DecodeError, RecursionError) as error:
            raise Unusable(f"it is corrupt, or not a safetensors file: its header cannot be read: {error}") from error
        require("ampguard" in self._metadata, "it is a safetensors file that ampguard did not write, and not a recording")
        version, newest = self._metadata["ampguard"], f"this release reads up to version {CONTAINER_VERSION}"
        require(version in ("1", str(CONTAINER_VERSION)), f"it has format version {version!r}, and {newest}")

        self._entries = dict(sorted(entries.items(), key=lambda item: item[1].data_offsets))
        self._data_start, self._data_bytes = 8 + length, 0
        for key, entry in self._entries.items():
            follows = entry.data_offsets[0] == self._data_bytes and entry.size >= 0
            require(follows, f"it is corrupt: there is a gap or an overlap before {key!r}")
            self._data_bytes += entry.size
        held = os.fstat(self._file.fileno()).st_size - self._data_start
        sizes = f"it should hold {self._data_bytes} bytes of data, but holds {held}"
        require(held == self._data_bytes, f"it is {'truncated' if held < self._data_bytes else 'corrupt'}: {sizes}")
        return header

    def _check_checksum(self, header: bytes) -> None:
        stored, crc = self._metadata.get("crc64", ""), crc64()
        checksum = crc(header.replace(stored.encode(), BLANK_CHECKSUM.encode(), 1), 0)
        for block in self._blocks(0, self._data_bytes):
            checksum = crc(block, checksum)
        require(f"{checksum:016x}" == stored, "it is corrupt: its checksum does not match")

    def _blocks(self, begin: int, end: int) -> Iterator[bytes]:
        for position in range(begin, end, BLOCK_BYTES):
            size = min(BLOCK_BYTES, end - position)
            block = os.pread(self._file.fileno(), size, self._data_start + position)
            require(len(block) == size, "it was truncated while it was being read")
            yield block

    def _bytes(self, key: str, dtype: str) -> bytes:
        require(key in self._entries and self._entries[key].dtype == dtype, f"it lacks the {dtype} tensor {key!r}")
        return b"".join(self._blocks(*self._entries[key].data_offsets))

    def _count(self, key: str) -> int:
        data = self._bytes(key, "I64")
        require(len(data) == 8, f"its {key!r} is not one number")
        return int.from_bytes(data, "little", signed=True)

    def batch_tensors(self) -> dict[tuple[int, int], str]:
        """Describes the kept window's tensors, such as "F32 [2, 8]", by their micro-batch and their place in it."""
        described = {}
        for key, entry in self._entries.items():
            if place := re.fullmatch(rf"{self._window}/([0-9]{{1,9}})/tensor/([0-9]{{1,9}})", key):
                kind, shape = entry.dtype, entry.shape
                if (sizes := f"sparse/{key}/sizes") in self._entries:
                    data = self._bytes(sizes, "I64")
                    kind, shape = f"sparse {kind}", list(struct.unpack_from(f"<{len(data) // 8}q", data))
                described[int(place[1]), int(place[2])] = f"{kind} {shape}"
        return dict(sorted(described.items()))

    def _kept_name(self, key: str) -> str | None:
        parts = re.fullmatch(r"(sparse/|)(window|shrunk)(/.*)", key, re.DOTALL)
        if not parts:
            return key
        return f"{parts[1]}window{parts[3]}" if parts[2] == self._window else None

    def write_smallest(self, output: BinaryIO) -> None:
        """Writes this recording with its shrunken window, if it has one, in place of the whole one."""
        # The tensors keep their order, which is by the width of their type, so each stays aligned.
        kept = {name: entry for key, entry in self._entries.items() if (name := self._kept_name(key)) is not None}
        placed, position = {}, 0
        for name, entry in kept.items():
            placed[name] = msgspec.structs.replace(entry, data_offsets=(position, position + entry.size))
            position += entry.size
        metadata = {"ampguard": self._metadata["ampguard"], "crc64": BLANK_CHECKSUM}
        for key, value in self._metadata.items():
            if not key.startswith(BYTEWISE):
                metadata.setdefault(key, value)
            elif (marked := self._kept_name(key.removeprefix(BYTEWISE))) is not None:
                metadata[BYTEWISE + marked] = value

        header, crc = header_of(metadata, placed), crc64()
        output.write(len(header).to_bytes(8, "little") + header)
        checksum = crc(header, 0)
        for entry in kept.values():
            for block in self._blocks(*entry.data_offsets):
                checksum = crc(block, checksum)
                output.write(block)
        output.seek(8)
        output.write(header_of(metadata | {"crc64": f"{checksum:016x}"}, placed))


@contextmanager
def opened_recording(path: Path) -> Iterator[RecordingFile]:
    """The file stays open, so a run that replaces it meanwhile does not change what was verified."""
    try:
        require(not path.is_dir(), "it is a folder; name one of the recordings in it")
        require(path.is_file(), "there is no such file")
        with path.open("rb") as file:
            yield RecordingFile(file)
    except Unusable as error:
        raise CannotRun(f"cannot read {path}: {error}") from error
