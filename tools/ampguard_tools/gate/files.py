"""Reads and parses files that may be damaged, and writes files whole. Bad input raises one of UNREADABLE."""

import codecs
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import msgspec

from .text import printable

UNREADABLE = (ValueError, OSError, RecursionError, msgspec.DecodeError)
MAX_FILE_BYTES = 64 << 20
MAX_JSON_DEPTH = 32


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def read_limited(blocks: Iterable[bytes]) -> bytes:
    """Counts the bytes that arrive, because the size in an archive's header may be anything."""
    content = bytearray()
    for block in blocks:
        content += block
        require(len(content) <= MAX_FILE_BYTES, "it is over the limit of 64 MiB a file")
    return bytes(content)


def read_file(path: Path) -> bytes:
    require(path.exists(), "it does not exist")
    require(path.is_file(), "it is not a file")
    with path.open("rb") as file:
        return read_limited(iter(lambda: file.read(1 << 16), b""))


def write_file(path: Path, text: str) -> None:
    """Writes through a rename, so that a reader never sees half of the file."""
    partial = path.with_name(path.name + ".partial")
    partial.write_text(text, encoding="utf-8")
    os.replace(partial, path)


def decode(content: bytes) -> str:
    """Follows a byte order mark, and replaces bytes that are not valid."""
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return content.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")


def parse_json(text: str) -> Any:
    """Returns the value with every string in it made printable."""
    return _cleaned(msgspec.json.decode(text), 0)


def _cleaned(value: Any, depth: int) -> Any:
    require(depth <= MAX_JSON_DEPTH, "it is nested too deeply")
    if isinstance(value, dict):
        return {printable(key): _cleaned(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [item if isinstance(item, float) else _cleaned(item, depth + 1) for item in value]
    return printable(value) if isinstance(value, str) else value


class _TreeWithoutEntities(ElementTree.TreeBuilder):
    def doctype(self, name: str, pubid: str, system: str) -> None:
        raise ValueError("it has a DOCTYPE, whose entities could expand past the limit on a file's size")


def parse_xml(content: bytes) -> ElementTree.Element:
    require(content, "it is empty")
    # A test may print what XML does not allow, such as a colour code. A zero byte is damage, so it stays an error.
    text = re.sub("[\x01-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]", "?", decode(content))
    try:
        return ElementTree.fromstring(text, ElementTree.XMLParser(target=_TreeWithoutEntities()))
    except ElementTree.ParseError as error:
        raise ValueError(f"it is truncated or malformed: {error}") from error
