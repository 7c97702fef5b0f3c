"""Fills in the Jinja templates of source files, build files and pages, which lie in the folder templates."""

from pathlib import Path

import jinja2

TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)


def render(template: str, /, **values: object) -> str:
    """Escapes nothing, because each template is in another language. The caller escapes its values."""
    return TEMPLATES.get_template(f"{template}.jinja").render(values)
