"""Winograd's three matrices, and products with them that skip zeros and share what mirrored points share.

Along one axis, m outputs of a filter of r taps are A.T @ ((G @ w) * (B @ x)): m + r - 1 products, not m * r.
G and A evaluate polynomials at that many points, and B interpolates.
See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2015), arXiv 1509.09308.
"""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

MOST_POINTS = 10  # more would round worse than 3e-4


class Transforms(NamedTuple):
    """Each has a row for each point: first 0 and perhaps infinity, then pairs of p and -p."""

    inputs: np.ndarray  # B
    taps: np.ndarray  # G
    outputs: np.ndarray  # A


@functools.cache
def transforms(outputs: int, taps: int) -> Transforms:
    points = outputs + taps - 1
    alone = [0, points / 2][: 2 - points % 2]
    pairs = [sign * k for k in range(1, (points + 1) // 2) for sign in (1, -1)]
    angles = np.pi * np.array(alone + pairs)[:, None] / points  # a point is the tangent of its angle
    angles += 0.11 * np.sin(4 * angles)  # this spread rounds least

    def evaluation(terms: int) -> np.ndarray:
        return np.cos(angles) ** np.arange(terms)[::-1] * np.sin(angles) ** np.arange(terms)

    exact = np.linalg.inv(evaluation(points)).T, evaluation(taps), evaluation(outputs)
    b, g, a = (np.where(np.abs(matrix) < 1e-12, 0, matrix) for matrix in exact)
    # G takes a factor from each row of A and B, so that the row starts with 1, which saves a product.
    of_b, of_a = (np.abs(np.take_along_axis(m, (m != 0).argmax(1)[:, None], 1)) for m in (b, a))
    return Transforms(b / of_b, g * of_a * of_b, a / of_a)


def weighted(weights: Iterable, values: Sequence) -> Any:
    """The sum of their products, without those whose weight is zero."""
    return functools.reduce(operator.add, (w * v for w, v in zip(weights, values, strict=True) if w))


def forth(matrix: np.ndarray, values: Sequence) -> list:
    """matrix @ values. The rows of p and -p differ only in the signs of their odd terms."""
    alone = 2 - len(matrix) % 2
    results = [weighted(row, values) for row in matrix[:alone].tolist()]
    for row in matrix[alone::2].tolist():
        even, odd = (weighted(row[k::2], values[k::2]) for k in range(2))
        results += [even + odd, even - odd]
    return results


def back(matrix: np.ndarray, values: Sequence) -> list:
    """matrix.T @ values."""
    alone = 2 - len(matrix) % 2
    pairs = list(zip(values[alone::2], values[alone + 1 :: 2], strict=True))
    merged = [*values[:alone], *(a + b for a, b in pairs)], [*values[:alone], *(a - b for a, b in pairs)]
    return [
        weighted(column, merged[k % 2])
        for k, column in enumerate(np.delete(matrix, np.s_[alone + 1 :: 2], 0).T.tolist())
    ]
