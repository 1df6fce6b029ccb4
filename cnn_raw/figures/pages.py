"""Fills in the HTML and SVG templates. Every value is escaped, so users' text stays text."""

import base64
import io
import re
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from cnn_raw.figures import MARK
from cnn_raw.text import printable

FOLDERS = re.compile(r"(?<![^\s=,;:])([A-Za-z]:|~\w*|\.\.)?[/\\](.*[/\\])?", re.DOTALL)
TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("cnn_raw.figures"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=lambda value: printable(value) if type(value) is str and not value.isprintable() else value,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(template: str, **values: Any) -> bytes:
    return TEMPLATES.get_template(template).render(values, mark=MARK, uri=data_uri, width=png_width).encode()


def without_folders(value: object) -> str:
    """A value as text, in which a path that leads out of the working folder keeps only its last part."""
    if isinstance(value, list | tuple):
        return ", ".join(map(without_folders, value))
    return FOLDERS.sub("", str(value).rstrip("/\\"))


def data_uri(source: Path | Image.Image) -> str:
    """A PNG as text, so that the page needs no other file."""
    if isinstance(source, Path):
        png = source.read_bytes()
    else:
        source.save(buffer := io.BytesIO(), "png")
        png = buffer.getvalue()
    return "data:image/png;base64," + base64.b64encode(png).decode()


def png_width(path: Path) -> int:
    with Image.open(path) as image:
        return image.width
