"""The lines of a CSV, and the cells of a line."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path

from cnn_raw.data.limits import MAX_LINE_CHARACTERS, require_at_most
from cnn_raw.data.reading import decoding, open_bytes
from cnn_raw.errors import UserError

SEPARATORS = "\t;|, "  # by precedence: beside a semicolon, a comma is a decimal mark


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that hold something, numbered as an editor shows them."""
    with decoding(path), io.TextIOWrapper(open_bytes(path), "utf-8-sig") as file:
        try:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
                if len(line) > MAX_LINE_CHARACTERS:
                    require_at_most(len(line), MAX_LINE_CHARACTERS, f"characters in line {number} of {path}")
                if "\0" in line:
                    raise UnicodeError
                if line.lstrip(SEPARATORS + '"\n\xa0\x1a'):
                    yield number, line.rstrip("\n")
        except UnicodeError:
            raise UserError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None


def separator_of(line: str) -> str:
    most = max(map(line.count, SEPARATORS[:-1]))
    return next((mark for mark in SEPARATORS[:-1] if line.count(mark) >= max(1, most / 2)), " ")


def cells_of(line: str, separator: str) -> list[str]:
    """Without the spaces around them, and without the empty ones at the end."""
    try:
        cells = next(csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True))
    except csv.Error:  # a cell past the module's limit, which the caller reports as no number
        cells = line.split(separator)
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def number_in(cell: str) -> float | None:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return None
