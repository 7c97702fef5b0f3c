"""Fills the templates of the reports. An HTML template escapes every value, and the Markdown one uses its filter."""

from pathlib import Path

import jinja2

from .text import markdown, one_line, printable

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=jinja2.select_autoescape(["html.jinja"]),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters |= {"markdown": markdown, "one_line": one_line, "printable": printable}


def render(template: str, **values: object) -> str:
    return _TEMPLATES.get_template(template).render(values)
