"""A filter for each channel, and its gradient. Each input is loaded once for several outputs."""

import functools
import itertools
import math
from collections.abc import Iterator

from cnn_raw.kernels.loops.arrays import Array, row_of_zeros
from cnn_raw.kernels.loops.code import LANES, PANELS, REGISTERS, ROWS, Code, Index, Vector
from cnn_raw.kernels.loops.product import groups
from cnn_raw.kernels.loops.windows import Sliding, in_phases


def runs_of_columns(sliding: Sliding, x: Array, w: Array, y: Array, most: int) -> Iterator[tuple]:
    """Loops over the columns of y, at most `most` at a time, and yields them with what their windows see.

    That is a list of pairs: a column of x, and each (output, tap) that meets it. Padding is left out.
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
    for step in x.code.range(len(inner) * size, size):
        yield run(inner[0] + step, size)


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

    def add(
        n: Index, tap_rows: list, columns: list, seen: list, c: Index, totals: list[Vector], i: Index
    ) -> list:
        rows = [x.row(n, i * sliding.strides[0] + u + -sliding.before[0], zeros) for u in tap_rows]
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
        for columns, seen in runs_of_columns(sliding, x, dw, dy, 8):
            for c in code.share(PANELS, channels, LANES):
                for tap_rows in groups(code, high, max((REGISTERS - 1) // wide - 1, 1)):
                    totals = [code.constant(0)] * (len(tap_rows) * wide)
                    totals = code.sums(
                        dy.shape[1:2], functools.partial(add, n, tap_rows, columns, seen, c), totals
                    )
                    for (u, v), total in zip(itertools.product(tap_rows, range(wide)), totals, strict=True):
                        dw[u, v, 0, c] += total


def depthwise_input_gradient(code: Code, sliding: Sliding, dy: Array, w: Array, dx: Array) -> None:
    in_phases(depthwise, sliding, dy, w, dx)
