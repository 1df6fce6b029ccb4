"""A CSV with a row an image and a column a pixel, as in Kaggle's Digit Recognizer."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from cnn_raw.data.labels import NUMBER
from cnn_raw.data.limits import block_rows
from cnn_raw.data.readers.csv_layout import Layout, find_layout
from cnn_raw.data.readers.csv_lines import cells_of, number_in, numbered_lines
from cnn_raw.data.reading import Part, Reading
from cnn_raw.data.values import Unflatten, as_pixels, class_name, pixel_scale
from cnn_raw.errors import UserError

DECIMAL_COMMA = re.compile(r",(?<=[0-9],)(?=[0-9])")
Lines = list[tuple[int, str]]
Rows = tuple[list[int], np.ndarray, list[str]]  # line numbers, values [n, pixels], class names


def read_csv(path: Path, reading: Reading, split: str = "train") -> Iterator[Part]:
    table = Table(path, find_layout(path, reading), reading.labelled)
    scale = pixel_scale((values for _, values, _ in table.blocks()), reading)
    unflatten = Unflatten(table.layout.shape, reading)
    counts, lines = Counter[str](), dict[str, int]()
    for numbers, values, labels in table.blocks():
        counts.update(labels)
        lines.update(zip(labels, numbers, strict=False))
        pixels = as_pixels(values, scale, partial(table.pixel_place, numbers))
        yield Part(split, unflatten(pixels), np.array(labels))
    words = [name for name in counts if not NUMBER.fullmatch(name)]
    if words and sum(counts[word] for word in words) == len(words) <= counts.total() / 10:
        raise UserError(  # a slip, which would otherwise become a class of one image
            f"{table.place(lines[words[0]], table.label or 0)}: the label {words[0]!r} occurs once, "
            f"among labels that are numbers; correct it, or remove the row"
        )


class Table:
    def __init__(self, path: Path, layout: Layout, labelled: bool) -> None:
        self.path, self.layout = path, layout
        self.label = layout.label if labelled else None

    def blocks(self) -> Iterator[Rows]:
        lines = (line for line in numbered_lines(self.path) if line[0] >= self.layout.first_line)
        while block := list(islice(lines, block_rows([self.layout.width]))):
            try:
                rows = self.all_at_once(block)
            except ValueError:
                rows = self.cell_by_cell(block)
            if rows[0]:
                yield rows

    def all_at_once(self, lines: Lines) -> Rows:
        """NumPy's parser, for regular rows. It raises ValueError at anything else."""
        layout, labels = self.layout, []

        def keep_label(cell: str) -> int:
            labels.append(class_name(cell))
            return 0

        texts = [text.rstrip(layout.separator) for _, text in lines]
        if layout.separator != ",":
            texts = [DECIMAL_COMMA.sub(".", text) if "," in text else text for text in texts]
        others = set(range(layout.width)) - set(layout.pixels)
        converters: dict[Any, Any] = dict.fromkeys(others, len)  # any number will do
        if self.label is not None:
            converters[self.label] = keep_label
        whole = not any("." in text or "-" in text for text in texts)  # integers parse twice as fast
        separator = layout.separator.strip(" ") or None
        dtype = np.dtype("i4" if whole else "f4")
        values = np.loadtxt(texts, dtype, None, separator, converters, ndmin=2, quotechar='"')
        if values.shape != (len(lines), layout.width):
            raise ValueError
        return [number for number, _ in lines], values[:, layout.pixels], labels

    def cell_by_cell(self, lines: Lines) -> Rows:
        """Reads what `all_at_once` cannot, or names the line and the column at fault."""
        layout, numbers, rows, labels = self.layout, [], [], []
        for number, text in lines:
            cells = cells_of(text, layout.separator)
            comment = text.lstrip().startswith(("#", "```")) and len(cells) < layout.width / 2
            if comment or cells == layout.header:  # joined files repeat their header
                continue
            if len(cells) > layout.width:
                place = self.place(number, layout.width)
                raise UserError(f"{place} is past the {layout.width:,} columns of the other rows; remove it")
            present, cells = len(cells), cells + [""] * (layout.width - len(cells))
            row = [number_in(cells[column]) for column in layout.pixels]
            if None in row:
                column = layout.pixels[row.index(None)]
                fault = f"is {cells[column][:40]!r}, not a number" if cells[column] else "is empty"
                fault = f"is missing: the row ends after {present:,} columns" if column >= present else fault
                raise UserError(f"{self.place(number, column)} {fault}; fill it in, or remove the row")
            if self.label is not None:
                try:
                    labels.append(class_name(cells[self.label]))
                except ValueError as error:
                    raise UserError(
                        f"{self.place(number, self.label)}: {error}; give the row a class"
                    ) from None
            numbers.append(number)
            rows.append(np.array(row))
        return numbers, np.array(rows), labels

    def place(self, line: int, column: int) -> str:
        header = self.layout.header
        name = f" ({header[column][:40]!r})" if column < len(header) else ""
        return f"{self.path}, line {line}, column {column + 1}{name}"

    def pixel_place(self, lines: list[int], row: int, pixel: int) -> str:
        return self.place(lines[row], self.layout.pixels[pixel])
