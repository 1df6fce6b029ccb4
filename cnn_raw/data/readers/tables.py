"""The rows of a table of text, and the cells of a row."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from cnn_raw.data.limits import MAX_IMAGES, MAX_LINE_CHARACTERS, require_at_most
from cnn_raw.data.readers.reading import decoding, open_bytes
from cnn_raw.errors import UserError

SUFFIXES = tuple(kind + packing for kind in (".csv", ".tsv", ".txt") for packing in ("", ".gz"))
SEPARATORS = "\t;|, "  # by precedence: beside a semicolon, a comma is a decimal mark
OPEN_QUOTE = re.compile(r'(^|[\t;|,]) *"[^"]*(""[^"]*)*$')


def open_text(path: Path) -> io.TextIOWrapper:
    """UTF-8, or the UTF-16 that PowerShell and Excel's "Unicode Text" write."""
    with open_bytes(path) as file:
        encoding = json.detect_encoding(file.read(4))
    return io.TextIOWrapper(open_bytes(path), encoding)


def numbered_lines(path: Path, most: int = 2 * MAX_IMAGES) -> Iterator[tuple[int, str]]:
    """The rows that hold something, numbered as an editor shows them. A quoted cell may span lines."""
    with decoding(path), open_text(path) as file:
        lines = enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1)
        try:
            for number, line in lines:
                pieces, length = [line], len(line)
                unclosed = '"' in line and line.count('"') % 2 == 1 and bool(OPEN_QUOTE.search(line))
                while unclosed and length <= MAX_LINE_CHARACTERS:
                    _, line = next(lines, (0, ""))
                    if not line:
                        raise UserError(f"{path}, line {number}: a quotation mark is never closed; remove it")
                    pieces.append(line)
                    length, unclosed = length + len(line), line.count('"') % 2 == 0
                if length > MAX_LINE_CHARACTERS or number > most:
                    require_at_most(number, most, f"lines in {path}")
                    require_at_most(length, MAX_LINE_CHARACTERS, f"characters in line {number} of {path}")
                if "\0" in (row := "".join(pieces)):
                    raise UserError(
                        f"{path} is not UTF-8 text: line {number} holds a NUL; save it as CSV UTF-8"
                    )
                if row.lstrip(SEPARATORS + '"\n\xa0\x1a'):
                    yield number, row.rstrip("\n")
        except UnicodeError:
            raise UserError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None


def first_lines(path: Path, most: int) -> dict[int, str]:
    lines, characters = {}, 0
    for number, line in numbered_lines(path):
        lines[number], characters = line, characters + len(line)
        if len(lines) == most or (characters > 2**20 and len(lines) > 8):
            break
    return lines


def cells_of(line: str, separator: str) -> list[str]:
    """Without the spaces around them, and without the empty ones at the end."""
    try:
        cells = next(csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True))
    except csv.Error:  # a cell past the module's limit
        cells = line.split(separator)
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def usual_width(rows: Iterable[list[str]]) -> int:
    """The width that holds most of the cells, so that titles and a stray row do not decide."""
    counts = Counter(map(len, rows))
    return max(counts, key=lambda width: width * counts[width], default=0)


def number_in(cell: str) -> float | None:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return None


def is_count(cells: list[str]) -> bool:
    """0, 1, 2, ... or 1, 2, 3, ..."""
    return any([*map(number_in, cells)] == [*range(start, start + len(cells))] for start in (0, 1))
