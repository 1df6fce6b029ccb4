"""The convolution as defined, with its gradients: for few channels, strides, 1x1 and depthwise filters."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cnn_raw.kernels.loops.arrays import Array, row_of_zeros, scratch
from cnn_raw.kernels.loops.code import LANES, PANELS, REGISTERS, ROWS, Code, Index, Vector, largest_divisor
from cnn_raw.kernels.loops.product import count_panels, groups, pack, panel_width, product

PACKED = 2**15  # elements of a filter that stay in the cache while the images pass by


class Sliding(NamedTuple):
    strides: tuple[int, ...]
    before: tuple[int, ...]  # zeros ahead of the first input


def framed(code: Code, sliding: Sliding, x: Array, w: Array, y: Array) -> Array:
    """The images with the zeros that the windows see around them, from the first window's corner on."""
    images, height, width, channels = x.shape
    top, left = (max(zeros, 0) for zeros in sliding.before)
    down, across = (max(-zeros, 0) for zeros in sliding.before)
    seen = [(y.shape[k + 1] - 1) * sliding.strides[k] + w.shape[k] for k in range(2)]
    frame, sides = x, (max(top + height, down + seen[0]), max(left + width, across + seen[1]))
    if sides != (height, width):
        frame = scratch(code, images, sides[0] + 1, sides[1], channels)
        gap = (sides[1] - width) * channels  # between one row's last pixel and the next one's first
        for n in code.range(images):
            code.clear(frame.address((n, 0, 0, 0)), (top * sides[1] + left) * channels)
            for i in code.range(height):
                code.copy(frame.address((n, top + i, left, 0)), x.address((n, i, 0, 0)), width * channels)
                code.clear(frame.address((n, top + i, left + width, 0)), gap)
            code.clear(
                frame.address((n, top + height, 0, 0)), (sides[0] + 1 - top - height) * frame.strides[1]
            )
    return frame.view((0, down, across, 0), *zip((images, *seen, channels), frame.strides, strict=True))


def windows(code: Code, sliding: Sliding, x: Array, w: Array, y: Array) -> None:
    """Row i of y = its windows, [column, u, v * channel], times w."""
    (high, wide, channels, filters), (down, across) = w.shape, sliding.strides
    (images, rows, columns, _), width, run = y.shape, panel_width(filters), wide * channels
    frame, room = framed(code, sliding, x, w, y), PACKED / (high * run * width)
    panels = largest_divisor(
        count_panels(filters) // math.gcd(count_panels(filters), code.parts[PANELS]), room
    )
    panels = panels if count_panels(filters) % code.parts[PANELS] == 0 else 1
    packed = scratch(code, panels, high, run, width)  # in the order in which the products read it
    for first in code.share(PANELS, filters, panels * width):
        for p in code.range(panels):
            pack(w, first + p * width, packed.part(p).reshaped(high, wide, channels, width))
        for row, p in ((row, p) for row in code.share(ROWS, images * rows) for p in code.range(panels)):
            n, i = divmod(row, rows)
            seen = frame.view(
                (n, i * down, 0, 0), (columns, across * channels), (high, frame.strides[1]), (run, 1)
            )
            for j, k, total in product(seen, packed.part(p)):
                y[n, i, j, first + p * width + k] = total


def windows_filter_gradient(code: Code, sliding: Sliding, x: Array, dy: Array, dw: Array) -> None:
    """Row u of dw = what it sees, [v * channel, row, column], times dy."""
    (high, wide, channels, filters), (down, across) = dw.shape, sliding.strides
    (images, rows, columns, _), width, run = dy.shape, panel_width(filters), wide * channels
    frame, band = framed(code, sliding, x, dw, dy), largest_divisor(rows, 256 / columns)
    packed, sums = scratch(code, band, columns, width), scratch(code, high, run, width)
    for panel in code.share(PANELS, filters, width):
        sums.clear()
        for n, b in code.grid(images, rows // band):
            for i, j in code.grid(band, columns):
                for k in range(0, width, LANES):
                    packed[i, j, k] = dy[n, b * band + i, j, panel + k]
            for u in code.range(high):
                axes = (run, 1), (band, down * frame.strides[1]), (columns, across * channels)
                for c, k, total in product(frame.view((n, b * band * down + u, 0, 0), *axes), packed):
                    sums[u, c, k] += total
        for u, c in code.grid(high, run):
            for k in range(0, width, LANES):
                dw.reshaped(high, run, filters)[u, c, panel + k] = sums[u, c, k]


def in_rows(x: Array, most: int) -> Array:
    """The pixels of x as images of one row each, of at most `most` pixels, and as many for each part."""
    pixels, parts = math.prod(x.shape[:-1]), x.code.parts[ROWS]
    most = min(most, pixels // parts)
    lengths = (largest_divisor(n, most) for n in (pixels // math.gcd(pixels, parts), pixels))
    length = next((length for length in lengths if length >= most // 8), pixels)
    return x.reshaped(pixels // length, 1, length, x.shape[-1])


def pointwise(code: Code, transposed: bool, x: Array, w: Array, y: Array) -> None:
    """y = x @ w, or x @ w.T, along the last axis."""
    w = w.reshaped(1, 1, *w.shape[-2:])
    windows(code, Sliding((1, 1), (0, 0)), in_rows(x, 128), w.swapped() if transposed else w, in_rows(y, 128))


def pointwise_filter_gradient(code: Code, _: None, x: Array, dy: Array, dw: Array) -> None:
    dw = dw.reshaped(1, 1, *dw.shape[-2:])
    windows_filter_gradient(code, Sliding((1, 1), (0, 0)), in_rows(x, 256), in_rows(dy, 256), dw)


def runs_of_columns(sliding: Sliding, x: Array, w: Array, y: Array, most: int) -> Iterator[tuple]:
    """Loops over y's columns, a few at a time. Yields those, and for each column of x that their windows
    see, (that column, [(an output, the tap by which it sees it)]). At the edges, the padding is left out.
    """
    across, left, wide, columns = sliding.strides[1], sliding.before[1], w.shape[1], y.shape[2]
    size = math.ceil(columns / math.ceil(columns / most))

    def run(j: Index, count: int) -> tuple:
        seen = []
        for k in range((count - 1) * across + wide):
            column = j * across + (k - left)
            if not isinstance(column, int) or 0 <= column < x.shape[2]:
                seen.append(
                    (column, [(n, k - n * across) for n in range(count) if 0 <= k - n * across < wide])
                )
        return [j + n for n in range(count)], seen

    starts = range(0, columns, size)
    inner = [j for j in starts if j + size <= columns and len(run(j, size)[1]) == (size - 1) * across + wide]
    for j in (j for j in starts if j not in inner):
        yield run(j, min(size, columns - j))
    for j in x.code.range(len(inner) * size, size):
        yield run(inner[0] + j, size)


def depthwise(code: Code, sliding: Sliding, x: Array, w: Array, y: Array) -> None:
    """Each channel has its own filter: w is [u, v, 1, channel]."""
    (high, wide, _, channels), zeros = w.shape, row_of_zeros(x)

    def add(n: Index, top: Index, seen: list, c: Index, totals: list[Vector], u: Index) -> list[Vector]:
        row, taps, totals = x.row(n, top + u, zeros), [w[u, v, 0, c] for v in range(wide)], list(totals)
        for column, uses in seen:
            value = row[column, c]
            for k, v in uses:
                totals[k] += value * taps[v]
        return totals

    for row in code.share(ROWS, math.prod(y.shape[:2])):
        n, i = divmod(row, y.shape[1])
        top = i * sliding.strides[0] + -sliding.before[0]
        for columns, seen in runs_of_columns(sliding, x, w, y, min(max(REGISTERS - 1 - wide, 4), 14)):
            for c in code.share(PANELS, channels, LANES):
                totals = [code.constant(0)] * len(columns)
                totals = code.sums((high,), functools.partial(add, n, top, seen, c), totals)
                for j, total in zip(columns, totals, strict=True):
                    y[n, i, j, c] = total


def depthwise_filter_gradient(code: Code, sliding: Sliding, x: Array, dy: Array, dw: Array) -> None:
    (high, wide, _, channels), zeros = dw.shape, row_of_zeros(x)

    def add(n: Index, us: list, columns: list, seen: list, c: Index, totals: list[Vector], i: Index) -> list:
        rows = [x.row(n, i * sliding.strides[0] + u + -sliding.before[0], zeros) for u in us]
        slope, totals = functools.cache(lambda k: dy[n, i, columns[k], c]), list(totals)
        for (column, uses), (r, row) in itertools.product(seen, enumerate(rows)):
            value = row[column, c]
            for k, v in uses:
                totals[r * wide + v] += value * slope(k)
        return totals

    for c in code.share(PANELS, channels, LANES):
        for u, v in code.grid(high, wide):
            dw[u, v, 0, c] = code.constant(0)
    for n in code.range(dy.shape[0]):
        for run in runs_of_columns(sliding, x, dw, dy, 8):
            for c in code.share(PANELS, channels, LANES):
                for us in groups(code, high, max((REGISTERS - 1) // wide - 1, 1)):
                    totals = [code.constant(0)] * (len(us) * wide)
                    totals = code.sums(dy.shape[1:2], functools.partial(add, n, us, *run, c), totals)
                    for (u, v), total in zip(itertools.product(us, range(wide)), totals, strict=True):
                        dw[u, v, 0, c] += total


def windows_input_gradient(code: Code, sliding: Sliding, dy: Array, w: Array, dx: Array) -> None:
    """dx is dy convolved with the filter turned round.

    Inputs that lie a stride apart meet the same taps, so each such phase is a convolution with no stride.
    """
    dense = w.shape[2] == dx.shape[3]
    turned, convolve = (w.flipped().swapped(), windows) if dense else (w.flipped(), depthwise)

    def every(array: Array, axis: int, starts: list[int]) -> Array:
        """array[starts[0]::down, starts[1]::across], on `axis` and the next."""
        axes, corner = list(zip(array.shape, array.strides, strict=True)), [0] * 4
        for k, (start, stride) in enumerate(zip(starts, sliding.strides, strict=True), axis):
            axes[k], corner[k] = (len(range(start, axes[k][0], stride)), axes[k][1] * stride), start
        return array.view(tuple(corner), *axes)

    for phase in np.ndindex(sliding.strides):
        before, first_taps = np.divmod(np.subtract(w.shape[:2], 1) - sliding.before - phase, sliding.strides)
        taps, inputs = every(turned, 0, first_taps.tolist()), every(dx, 1, list(phase))
        if 0 not in taps.shape + inputs.shape:
            convolve(code, Sliding((1, 1), tuple(before.tolist())), dy, taps, inputs)
        elif 0 not in inputs.shape:  # these meet no tap
            for row in code.share(ROWS, inputs.shape[0] * inputs.shape[1]):
                for j in code.range(inputs.shape[2]):
                    for c in code.share(PANELS, inputs.shape[3], LANES):
                        inputs[(*divmod(row, inputs.shape[1]), j, c)] = code.constant(0)
