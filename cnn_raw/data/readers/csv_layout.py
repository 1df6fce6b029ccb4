"""Works out where a CSV's rows start, and which columns hold the pixels and the label."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cnn_raw.data.dataset import Shape
from cnn_raw.data.files import natural
from cnn_raw.data.limits import require_images
from cnn_raw.data.readers.csv_lines import cells_of, number_in, numbered_lines, separator_of
from cnn_raw.data.reading import Reading, some
from cnn_raw.data.values import flat_shape
from cnn_raw.errors import UserError

LABEL = re.compile(r"labels?|class|target|y|digit|category", re.IGNORECASE)
INDEX = re.compile(r"|unnamed.*|index|idx|row|(image|img|row)?[ _]?id|file ?_?name", re.IGNORECASE)


class Unlabelled(UserError):
    """A table of pixels alone, where labels are needed."""


@dataclass(frozen=True)
class Layout:
    separator: str
    first_line: int  # of data
    header: list[str]  # empty where there is none
    width: int
    pixels: list[int]  # their columns, in the image's order
    label: int | None
    shape: Shape


def find_layout(path: Path, reading: Reading) -> Layout:
    separator, header, rows = head(path)
    first_line, width = min(rows), len(header) or usual_width(list(rows.values()))
    pixels, label = named_columns(path, header, reading) if header else ([], None)
    if not pixels:  # no header, or one that gives every column the same kind of name
        pixels = [c for c in range(width) if any(c < len(row) and row[c] for row in rows.values())]
        pixels = list(range(pixels[0], width)) if pixels else []
    shape = named_shape([header[c] for c in pixels] if header else []) or flat_shape(len(pixels), reading)
    if label is None and (shape is None or (reading.labelled and flat_shape(len(pixels) - 1, reading))):
        counted = [row[pixels[0]] for row in rows.values() if pixels and len(row) > pixels[0]]
        if is_count(counted) and flat_shape(len(pixels) - 2, reading):
            pixels = pixels[1:]
        if shape := flat_shape(len(pixels) - 1, reading):
            label = label_column(path, separator, first_line, pixels)
            pixels.remove(label)
    if shape is None:
        raise UserError(
            f"{path} has too few or too many pixel columns ({len(pixels):,}) for a square image; "
            f"give a label and one column a pixel, with --image_size HxW if the images are not square"
        )
    if label is None and reading.labelled:
        raise Unlabelled(f"{path} has pixels and no label column; add one named label, or give it to predict")
    require_images(1, shape, path)
    return Layout(separator, first_line, header, width, pixels, label, shape)


def head(path: Path) -> tuple[str, list[str], dict[int, list[str]]]:
    """The separator, the header, and the first rows by line number. A title above them is passed over."""
    lines, characters = {}, 0
    for number, line in numbered_lines(path):
        lines[number], characters = line, characters + len(line)
        if len(lines) == 64 or (characters > 2**20 and len(lines) > 8):
            break
    separator = separator_of(sorted(lines.values(), key=len)[len(lines) * 3 // 4]) if lines else ","
    rows = {number: cells_of(line.lstrip("#"), separator) for number, line in lines.items()}
    width, header = usual_width(list(rows.values())), list[str]()
    for number, cells in list(rows.items()):
        filled = [cell for cell in cells if cell]
        numbers = sum(number_in(cell) is not None for cell in filled)
        if len(filled) <= width / 2 and numbers <= min(3, len(filled) - 1):
            del rows[number]
        elif not header and (numbers < len(filled) / 2 or is_numbering(cells)):
            header = rows.pop(number)
        else:
            break
    if not rows:
        raise UserError(f"{path} has no rows of numbers; give a label and then one column a pixel")
    if header and header[0] and usual_width(list(rows.values())) == len(header) + 1:
        firsts = [cells[0] for cells in rows.values() if cells]
        header = ["", *header] if is_count(firsts) else header  # R gives its row numbers no heading
    return separator, header, rows


def usual_width(rows: list[list[str]]) -> int:
    """The width that holds most of the cells, so that titles and a stray row do not decide."""
    counts = Counter(map(len, rows))
    return max(counts, key=lambda width: width * counts[width], default=0)


def is_count(cells: list[str]) -> bool:
    """0, 1, 2, ... or 1, 2, 3, ..."""
    return any([*map(number_in, cells)] == [*range(start, start + len(cells))] for start in (0, 1))


def is_numbering(cells: list[str]) -> bool:
    """The header that pandas writes for unnamed columns. Past 255, a count cannot be pixels."""
    rest = [cell for cell in cells if not LABEL.fullmatch(cell) and not INDEX.fullmatch(cell)]
    return len(rest) > 3 and (
        is_count(rest) or (len(rest) > 257 and (is_count(rest[1:]) or is_count(rest[:-1])))
    )


def named_columns(path: Path, header: list[str], reading: Reading) -> tuple[list[int], int | None]:
    """The pixels are the columns whose names differ only in their numbers: pixel0, pixel1 or 1x1, 1x2."""
    kinds = [re.sub(r"[0-9]+", "0", re.sub(r"[\W_]", "", name.casefold())) for name in header]
    usual = Counter(kind for kind in kinds if kind).most_common(1)
    pixels = [column for column, kind in enumerate(kinds) if usual and kind == usual[0][0]]
    others = [c for c in sorted({*range(len(header))} - {*pixels}) if not INDEX.fullmatch(header[c])]
    if len(others) > len(pixels):  # the names follow no pattern
        pixels = sorted(pixels + others)
        others = [column for column in pixels if LABEL.fullmatch(header[column])]
        pixels = [column for column in pixels if column not in others]
    elif len({header[column] for column in pixels}) == len(pixels):
        pixels.sort(key=lambda column: natural(header[column])[0][1::2])
    labels = [column for column in others if LABEL.fullmatch(header[column])] or others
    if len(labels) > 1 and reading.labelled:
        names = some([header[column] for column in labels])
        raise UserError(f"{path} has several columns that could be the label: {names}; name just one label")
    if unused := [header[column] for column in others if column not in labels]:
        reading.note(f"these columns were not used: {some(unused)}")
    return pixels, labels[0] if labels else None


def named_shape(names: list[str]) -> Shape | None:
    """The shape that names from 1x1 to 28x28 spell out."""
    last = re.fullmatch(r"([0-9]{1,5})x([0-9]{1,5})", names[-1].lower()) if names else None
    return (int(last[1]), int(last[2]), 1) if last and int(last[1]) * int(last[2]) == len(names) else None


def label_column(path: Path, separator: str, first_line: int, columns: list[int]) -> int:
    """The first or the last, where no name tells: a corner pixel is like its neighbour, and a label is not.

    Rows from the whole file vote, as its first rows may all be of one class.
    """
    ends, rows = [columns[0], columns[-1], columns[1], columns[-2]], []
    for seen, (number, line) in enumerate(numbered_lines(path)):
        if number >= first_line and seen % (1 + seen // 256) == 0:
            cells = cells_of(line, separator)
            if len(cells) > columns[-1]:
                rows.append([number_in(cells[column]) for column in ends])
    values = np.array(rows, float).reshape(-1, 4).T.clip(-1e9, 1e9)  # text becomes NaN
    text = np.isnan(values[:2]).sum(1) > len(rows) / 2
    unlike = np.nansum(np.abs(values[:2] - values[2:]), 1)
    counts = [
        len(distinct) > 1 and is_count([*map(str, distinct)]) for distinct in map(np.unique, values[:2])
    ]
    for end, other in ((0, 1), (1, 0)):
        if text[end] or (
            not text[other] and unlike[end] > 3 * unlike[other] and counts[end] >= counts[other]
        ):
            return ends[end]
    raise UserError(
        f"{path} does not show whether its label is first or last; add a header that names it label"
    )
