"""Keeps text from cases and results as text, wherever it is written."""

import re


def printable(text: object) -> str:
    """Returns text that is safe in XML and on a terminal: valid Unicode, with no controls but newline and tab."""
    return re.sub("[\ud800-\udfff\ufffe\uffff]", "\ufffd", re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", str(text)))


def one_line(text: str) -> str:
    return " ".join(text.split())


def markdown(text: str) -> str:
    return re.sub(r"[\\`*_{}\[\]()<>#+!|&~$:@]", r"\\\g<0>", one_line(text))


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
