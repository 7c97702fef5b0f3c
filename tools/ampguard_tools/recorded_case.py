"""Writes the source of a case for a recorded failure, which tools/new_case --from asks for."""

import re
import textwrap
from dataclasses import dataclass

from .recording_file import RecordingFile
from .rendering import render

COLUMNS = 120
# The recording keeps the whole of a longer text.
LONGEST_TEXT = 2000
MOST_TENSORS = 16
# The builds take a file with "add_scenario(" for a scenario's, and two question marks may begin a trigraph.
RISKY = re.compile(r'["\\\n\t]|(?<=\?)\?|(?<=add_scenario)\(|[^ -~]')
ESCAPES = {'"': '\\"', "\\": "\\\\", "\n": "\\n", "\t": "\\t", "?": "\\?", "(": "\\050"}
ONE_CHARACTER = r"\\u[0-9a-f]{4}|\\U[0-9a-f]{8}|\\050|\\.|."


@dataclass(frozen=True)
class UsersCode:
    """The model and the loss are C++ expressions. Both are empty if the user is to fill them in."""

    headers: list[str]
    model: str
    loss: str


def readable(data: bytes) -> str:
    """Spells out control characters and bytes that are not UTF-8, because the text ends up in JSON, XML and terminals."""
    text = data.decode(errors="backslashreplace").strip()
    text = text if len(text) <= LONGEST_TEXT else text[:LONGEST_TEXT] + " [...]"
    return "".join(each if each.isprintable() or each in "\n\t" else ascii(each)[1:-1] for each in text)


def escaped(text: str) -> str:
    def escape(match: re.Match[str]) -> str:
        code = ord(match[0])
        return ESCAPES.get(match[0]) or (f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}")

    return RISKY.sub(escape, text)


def assignment(field: str, text: str) -> str:
    """Lays the statement out as clang-format does. A literal ends between words if it can, and never inside an escape."""
    start, indent, content = f"  failure.report.{field} =", " " * 6, escaped(text)
    if len(one_line := f'{start} "{content}";') <= COLUMNS:
        return one_line
    width = COLUMNS - len(f'{indent}"";')
    literals, literal, word_end = [], "", 0
    for character in re.findall(ONE_CHARACTER, content):
        while len(literal + character) > width:
            cut = word_end or len(literal)
            literals.append(literal[:cut])
            literal, word_end = literal[cut:], 0
        literal += character
        if character in (" ", "\\n"):
            word_end = len(literal)
    return "\n".join([start, *(f'{indent}"{each}"' for each in [*literals, literal])]) + ";"


def batch_comment(recording: RecordingFile) -> list[str]:
    tensors = recording.batch_tensors()
    lines = [f"micro-batch {batch}, batch[{place}]: {kind}" for (batch, place), kind in tensors.items()]
    if len(lines) > MOST_TENSORS:
        lines[MOST_TENSORS:] = [f"and {len(lines) - MOST_TENSORS} more"]
    return [part for line in lines for part in textwrap.wrap(line, COLUMNS - 10)]


def source_for(recording: RecordingFile, name: str, report: tuple[str, bytes], code: UsersCode) -> str:
    """`report` is the field, "url" or "ticket", and its text, which may be empty."""
    field, text = report
    failure = readable(recording.failure)
    texts = {field: readable(text)} if text else {}
    texts["symptom"] = readable(recording.message) or f"Step {recording.step} failed with {failure}."
    texts["cause"] = readable(recording.explanation) or "The run that recorded the failure did not explain it."
    return render(
        "recorded_case.cc",
        name=name,
        recording=recording,
        code=code,
        includes=[header if header.startswith("<") else f'"{header}"' for header in code.headers],
        report=[assignment(*item) for item in texts.items()],
        tensors=batch_comment(recording),
    )
