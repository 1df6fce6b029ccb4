"""The matrix product inside every convolution."""

import functools
import itertools
import math
from collections.abc import Iterator

from cnn_raw.kernels.loops.arrays import Array, padded
from cnn_raw.kernels.loops.code import LANES, REGISTERS, Code, Index, Vector
from cnn_raw.kernels.loops.pairs import dot


def panel_width(filters: int) -> int:
    """How many of the filters one product takes: a few vectors, and the same number each time."""
    vectors = padded(filters) // LANES
    return LANES * max(n for n in range(1, REGISTERS // 8 + 2) if vectors % n == 0)


def count_panels(filters: int) -> int:
    return padded(filters) // panel_width(filters)


def pack(w: Array, first: Index, panel: Array) -> None:
    """panel[u, v, c] = w[u, v, c, first : first + width]. The filters of w need not lie side by side."""
    code, (high, wide, channels, filters), width = w.code, w.shape, panel.shape[-1]
    if w.strides[-1] == 1:
        for u, v, c in code.grid(high, wide, channels):
            for k in range(0, width, LANES):
                panel[u, v, c, k] = w[u, v, c, first + k]
        return
    whole, rest = divmod(channels, LANES)
    for u, v, vector in code.grid(high, wide, width // LANES):
        # Past the last filter it repeats that one. No one stores what comes of it.
        rows = [code.least(first + vector * LANES + lane, filters - 1) for lane in range(LANES)]
        for start, blocks, count in ((0, whole, LANES), (whole * LANES, rest > 0, rest)):
            for c in code.range(blocks * LANES, LANES):
                block = transposed([w.swapped()[u, v, row, start + c] for row in rows])
                for lane in range(count):
                    panel[u, v, start + c + lane, vector * LANES] = block[lane]


def transposed(rows: list[Vector]) -> list[Vector]:
    """Of a square. Each round swaps one bit of a lane's number with that bit of its row's."""
    rows = list(rows)
    for bit in (2**k for k in range(LANES.bit_length() - 1)):
        low = [LANES + lane - bit if lane & bit else lane for lane in range(LANES)]
        for r in (r for r in range(LANES) if not r & bit):
            a, b = rows[r], rows[r + bit]
            rows[r], rows[r + bit] = a.pick(low, b), a.pick([lane + bit for lane in low], b)
    return rows


def groups(code: Code, rows: int, most: int) -> Iterator[list[Index]]:
    """Loops over the rows in groups of at most `most`, as equal as they can be."""
    total = math.ceil(rows / most)
    height, taller = divmod(rows, total)  # `taller` groups have one row more
    for start, count, size in ((0, taller, height + 1), (taller * (height + 1), total - taller, height)):
        for top in code.range(count * size, size):
            yield [start + top + r for r in range(size)]


def product(left: Array, right: Array) -> Iterator[tuple]:
    """Yields (r, k, the sum over d of left[r, *d] * right[*d, k]). `right` is one panel wide.

    It sums as many rows at once as fit into the registers, so that each load serves many multiplications.
    """
    code, columns = left.code, range(0, right.shape[-1], LANES)

    def add(group: list[Index], totals: list[Vector], *d: Index) -> list[Vector]:
        vectors, sums = [right[(*d, k)] for k in columns], iter(totals)
        factors = (left.one(r, *d) for r in group)
        return [dot(next(sums), factor, vector) for factor in factors for vector in vectors]

    for group in groups(code, left.shape[0], min((REGISTERS - 1) // len(columns) - 1, 12)):
        zeros = [code.constant(0)] * (len(group) * len(columns))
        totals = code.sums(right.shape[:-1], functools.partial(add, group), zeros)
        for (r, k), total in zip(itertools.product(group, columns), totals, strict=True):
            yield r, k, total
