"""The matrix product inside every convolution."""

import functools
import itertools
import math
from collections.abc import Iterator

from cnn_raw.kernels.loops.arrays import Array, padded
from cnn_raw.kernels.loops.code import LANES, REGISTERS, Index, Vector, constant


def panel_width(filters: int) -> int:
    """How many of the filters one product takes: a few vectors, and the same number each time."""
    vectors = padded(filters) // LANES
    return LANES * max(n for n in range(1, REGISTERS // 8 + 2) if vectors % n == 0)


def product(left: Array, right: Array, first: Index, width: int) -> Iterator[tuple]:
    """Yields (r, k, the sum over d of left[r, *d] * right[*d, first + k]), for each r and k < width.

    It sums as many rows at once as fit into the registers, so that each load serves many multiplications.
    """
    code, rows, columns = left.code, left.shape[0], range(0, width, LANES)

    def add(group: list[Index], totals: list[Vector], *d: Index) -> list[Vector]:
        vectors, sums = [right[(*d, first + k)] for k in columns], iter(totals)
        factors = (left.one(r, *d) for r in group)
        return [next(sums) + factor * vector for factor in factors for vector in vectors]

    groups = math.ceil(rows / min((REGISTERS - 1) // len(columns) - 1, 12))
    height, taller = divmod(rows, groups)  # `taller` groups have one row more
    for start, count, size in ((0, taller, height + 1), (taller * (height + 1), groups - taller, height)):
        for top in code.range(count * size, size):
            group = [start + top + r for r in range(size)]
            zeros = [Vector(code, constant(0))] * (size * len(columns))
            totals = code.sums(right.shape[:-1], functools.partial(add, group), zeros)
            for (r, k), total in zip(itertools.product(group, columns), totals, strict=True):
                yield r, k, total
