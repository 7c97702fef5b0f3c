"""Reads what the tools need from the project's Markdown: code blocks, links and anchors."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

FENCED = re.compile(r"^(?:<!-- ([^\n]*) -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Block:
    comment: str  # This is the text of the HTML comment on the line before the block, if there is one.
    language: str
    text: str


def blocks_of(page: Path) -> list[Block]:
    return [Block(*parts) for parts in FENCED.findall(page.read_text(encoding="utf-8-sig"))]


def prose_of(page: Path) -> str:
    return FENCED.sub("", page.read_text(encoding="utf-8-sig"))


def anchors_of(page: Path) -> set[str]:
    """Names the headings as GitHub does, which numbers those that repeat."""
    headings = re.findall(r"^#{1,6} +(.*?) *$", prose_of(page), re.MULTILINE)
    titles = (re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", heading) for heading in headings)
    counts = Counter(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)
    return {f"{name}-{repeat}" if repeat else name for name, count in counts.items() for repeat in range(count)}


def broken_links(page: Path) -> list[str]:
    """Returns the page's relative links whose file or heading does not exist."""
    without_code = re.sub(r"(?<!\\)`[^`\n]*`", "", prose_of(page))
    broken = []
    for link in re.findall(r"(?<!\\)\]\(([^)\s]+)\)", without_code):
        parts = urlsplit(link)
        if parts.scheme:
            continue
        target = page.parent / unquote(parts.path) if parts.path else page
        if not target.exists() or (parts.fragment and target.suffix == ".md" and parts.fragment not in anchors_of(target)):
            broken.append(link)
    return broken
