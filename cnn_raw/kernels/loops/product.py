"""The matrix product inside every convolution."""

import functools
import itertools
import math
from collections.abc import Iterator

from cnn_raw.kernels.loops.arrays import Array, padded
from cnn_raw.kernels.loops.code import LANES, REGISTERS, Code, Index, Vector


def panel_width(filters: int) -> int:
    """How many of the filters one product takes: a few vectors, and the same number each time."""
    vectors = padded(filters) // LANES
    return LANES * max(n for n in range(1, REGISTERS // 8 + 2) if vectors % n == 0)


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
        return [next(sums) + factor * vector for factor in factors for vector in vectors]

    for group in groups(code, left.shape[0], min((REGISTERS - 1) // len(columns) - 1, 12)):
        zeros = [code.constant(0)] * (len(group) * len(columns))
        totals = code.sums(right.shape[:-1], functools.partial(add, group), zeros)
        for (r, k), total in zip(itertools.product(group, columns), totals, strict=True):
            yield r, k, total
