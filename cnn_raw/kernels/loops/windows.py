"""The convolution as it is defined, and its filter gradient: for few channels, strides and 1x1 filters."""

from collections.abc import Iterator
from typing import NamedTuple

from cnn_raw.kernels.loops.arrays import Array, padded, scratch
from cnn_raw.kernels.loops.code import LANES, Code, Index
from cnn_raw.kernels.loops.product import panel_width, product


class Sliding(NamedTuple):
    strides: tuple[int, int]
    before: tuple[int, int]  # zeros ahead of the first input


def framed(code: Code, sliding: Sliding, x: Array, w: Array) -> Iterator[tuple[Index, Array]]:
    """Each image with zeros around it, as [row, column * channel], where a row of a window is contiguous."""
    (images, height, width, channels), (top, left) = x.shape, sliding.before
    frame = scratch(code, top + height + w.shape[0], padded((left + width + w.shape[1]) * channels + LANES))
    frame.clear()
    for n in code.range(images):
        for i in code.range(height):
            for c in code.range(width * channels, LANES):
                frame[i + top, c + left * channels] = x.reshaped(images, height, width * channels)[n, i, c]
        yield n, frame


def windows(code: Code, sliding: Sliding, x: Array, w: Array, y: Array) -> None:
    (high, wide, channels, filters), (down, across) = w.shape, sliding.strides
    width, w_rows = panel_width(filters), w.reshaped(high, wide * channels, filters)
    for n, frame in framed(code, sliding, x, w):
        for panel in code.range(filters, width):
            for i in code.range(y.shape[1]):
                for j, k, total in product(
                    code,
                    y.shape[2],
                    (high, wide * channels),
                    width,
                    lambda j, u, c: frame.one(i * down + u, j * (across * channels) + c),
                    lambda u, c, k: w_rows[u, c, panel + k],
                ):
                    y[n, i, j, panel + k] = total


def windows_filter_gradient(code: Code, sliding: Sliding, x: Array, dy: Array, dw: Array) -> None:
    (high, wide, channels, filters), (down, across) = dw.shape, sliding.strides
    width, dw_rows = panel_width(filters), dw.reshaped(high, wide * channels, filters)
    dw.clear()
    for n, frame in framed(code, sliding, x, dw):
        for panel in code.range(filters, width):
            for u in code.range(high):
                for c, k, total in product(
                    code,
                    wide * channels,
                    dy.shape[1:3],
                    width,
                    lambda c, i, j: frame.one(i * down + u, j * (across * channels) + c),
                    lambda i, j, k: dy[n, i, j, panel + k],
                ):
                    dw_rows[u, c, panel + k] += total
