"""The matrix product inside every convolution."""

import itertools
from collections.abc import Callable, Iterator

from cnn_raw.kernels.loops.arrays import padded
from cnn_raw.kernels.loops.code import LANES, REGISTERS, Code, Index, Vector


def panel_width(filters: int) -> int:
    """How many of the filters one product takes: a few vectors, and the same number each time."""
    vectors = padded(filters) // LANES
    return LANES * max(n for n in range(1, REGISTERS // 8 + 2) if vectors % n == 0)


def most_rows(width: int) -> int:
    """So many rows of sums fit into the registers, beside one row of the right-hand matrix."""
    vectors = width // LANES
    return min((REGISTERS - 1 - vectors) // vectors, 12)


def product(
    code: Code, rows: int, depth: tuple[int, ...], width: int, left: Callable, right: Callable
) -> Iterator[tuple]:
    """Yields (r, k, the sum over d of left(r, *d) * right(*d, k)), for each row and each vector of columns."""
    groups = -(-rows // most_rows(width))
    height, taller = divmod(rows, groups)  # `taller` groups have one row more
    for first, count, size in ((0, taller, height + 1), (taller * (height + 1), groups - taller, height)):
        for top in code.range(count * size, size):
            places = list(itertools.product([top + first + r for r in range(size)], range(0, width, LANES)))

            def add(totals: list[Vector], *d: Index) -> list[Vector]:
                vectors, sums = [right(*d, k) for k in range(0, width, LANES)], iter(totals)
                factors = (left(top + first + r, *d) for r in range(size))
                return [next(sums) + factor * vector for factor in factors for vector in vectors]

            for (row, k), total in zip(places, code.sums(depth, len(places), add), strict=True):
                yield row, k, total
