"""The convolution as it is defined, and its filter gradient: for few channels, strides and 1x1 filters."""

from collections.abc import Iterator
from typing import NamedTuple

from cnn_raw.kernels.loops.arrays import Array, padded, scratch
from cnn_raw.kernels.loops.code import LANES, Code, Index
from cnn_raw.kernels.loops.product import panel_width, product


class Sliding(NamedTuple):
    strides: tuple[int, ...]
    before: tuple[int, ...]  # zeros ahead of the first input


def framed(code: Code, sliding: Sliding, x: Array, w: Array) -> Iterator[tuple[Index, Array]]:
    """Each image with zeros around it, as [row, column * channel]: a row of a window is then contiguous."""
    (images, height, width, channels), (top, left) = x.shape, sliding.before
    frame = scratch(code, top + height + w.shape[0], padded((left + width + w.shape[1]) * channels) + LANES)
    frame.clear()
    for n in code.range(images):
        for i in code.range(height):
            row = x.view((n, i, 0, 0), (width * channels, 1))
            for c in code.range(width * channels, LANES):
                frame[top + i, left * channels + c] = row[(c,)]
        yield n, frame


def by_rows(w: Array) -> Array:
    """A filter as [u, v * channel, filter]."""
    high, wide, channels, filters = w.shape
    return Array(w.code, w.start, (high, wide * channels, filters))


def windows(code: Code, sliding: Sliding, x: Array, w: Array, y: Array) -> None:
    """Row i of y = its windows, [column, u, v * channel], times w."""
    (high, wide, channels, filters), (down, across) = w.shape, sliding.strides
    (_, rows, columns, _), width, run = y.shape, panel_width(filters), wide * channels
    for n, frame in framed(code, sliding, x, w):
        for panel in code.range(filters, width):
            for i in code.range(rows):
                seen = frame.view(
                    (i * down, 0), (columns, across * channels), (high, frame.strides[0]), (run, 1)
                )
                for j, k, total in product(seen, by_rows(w), panel, width):
                    y[n, i, j, panel + k] = total


def windows_filter_gradient(code: Code, sliding: Sliding, x: Array, dy: Array, dw: Array) -> None:
    """Row u of dw = what it sees, [v * channel, row, column], times dy."""
    (high, wide, channels, filters), (down, across) = dw.shape, sliding.strides
    (_, rows, columns, _), width, run = dy.shape, panel_width(filters), wide * channels
    dw.clear()
    for n, frame in framed(code, sliding, x, dw):
        for panel in code.range(filters, width):
            for u in code.range(high):
                seen = frame.view(
                    (u, 0), (run, 1), (rows, down * frame.strides[0]), (columns, across * channels)
                )
                for c, k, total in product(seen, dy.part(n), panel, width):
                    by_rows(dw)[u, c, panel + k] += total
