"""Fills in the HTML and SVG templates. Every value is escaped, so users' text stays text."""

from typing import Any

import jinja2

from cnn_raw.analysis.outputs import MARK
from cnn_raw.text import printable

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("cnn_raw.analysis"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=lambda value: printable(value) if type(value) is str and not value.isprintable() else value,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(template: str, **values: Any) -> bytes:
    return TEMPLATES.get_template(template).render(values, mark=MARK).encode()
