"""Winograd's convolution, as matrix products on HWNC chunks.

Along one axis, m outputs of a filter of r taps are A @ ((G @ w) * (B @ x)): m + r - 1 products, not m * r.
G and A evaluate polynomials at that many points, and B interpolates. With the spatial axes in front,
padding, tiling and transforming a whole axis is one product with a constant matrix.
"""

import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

MOST_POINTS = 10  # more would round worse than 3e-4


def evaluation(points: int, terms: int) -> np.ndarray:
    """Values of homogeneous polynomials at points on the unit circle, spread so that rounding stays small."""
    angles = np.pi * (np.arange(points)[:, None] + 0.5) / points
    angles += 0.11 * np.sin(4 * angles)
    return np.cos(angles) ** np.arange(terms)[::-1] * np.sin(angles) ** np.arange(terms)


def apply(matrix: np.ndarray, x: tf.Tensor, times: int = 1) -> tf.Tensor:
    """matrix @ x, with x seen as [times, the matrix's columns, everything else]."""
    x = tf.reshape(x, [times, matrix.shape[1], -1])
    return tf.raw_ops.BatchMatMulV2(x=tf.constant(matrix, x.dtype), y=x)


def at_once(down: np.ndarray, across: np.ndarray) -> bool:
    """Small images take both axes in one product: more arithmetic, but one pass over memory."""
    return down.size * across.size <= 100 * 64  # up to 8x8 pixels


class Axis(NamedTuple):
    """One spatial axis of a convolution."""

    inputs: int
    outputs: int
    taps: int
    before: int  # zeros ahead of the first input
    tiles: int

    @property
    def tile(self) -> int:
        return math.ceil(self.outputs / self.tiles)

    @property
    def points(self) -> int:
        return self.tile + self.taps - 1

    @property
    def length(self) -> int:
        """After the transform, ordered by point and then by tile."""
        return self.points * self.tiles

    def tiled(self, block: np.ndarray, first: int, size: int) -> np.ndarray:
        """[length, size]: applies `block` to every tile of an axis that starts at `first`."""
        matrix = np.zeros((self.points, self.tiles, self.tiles * self.tile + self.taps - 1))
        for t in range(self.tiles):
            matrix[:, t, t * self.tile : t * self.tile + block.shape[1]] = block
        return matrix[..., first : first + size].reshape(self.length, size)

    def of_inputs(self) -> np.ndarray:
        return self.tiled(np.linalg.inv(evaluation(self.points, self.points)).T, self.before, self.inputs)

    def of_outputs(self) -> np.ndarray:
        return self.tiled(evaluation(self.points, self.tile), 0, self.outputs)


class Winograd(NamedTuple):
    """Transformed images are [row points, row tiles, column points, column tiles * images, channels]."""

    rows: Axis
    columns: Axis

    def forth(self, side: str, x: tf.Tensor) -> tf.Tensor:
        """Transforms HWNC images on the "inputs" or the "outputs" side."""
        down, across = (getattr(axis, f"of_{side}")() for axis in self)
        shape = [self.rows.points, self.rows.tiles, self.columns.points, -1, x.shape[-1]]
        if at_once(down, across):
            return tf.reshape(apply(np.kron(down, across), x), shape)
        return tf.reshape(apply(down, apply(across, x, down.shape[1])), shape)

    def back(self, side: str, x: tf.Tensor) -> tf.Tensor:
        """The transpose of `forth`."""
        down, across = (getattr(axis, f"of_{side}")().T for axis in self)
        shape = [len(down), len(across), -1, x.shape[-1]]
        if at_once(down, across):
            return tf.reshape(apply(np.kron(down, across), x), shape)
        return tf.reshape(apply(across, apply(down, x), len(down)), shape)

    def of_taps(self) -> np.ndarray:
        down, across = (evaluation(axis.points, axis.taps) for axis in self)
        return np.kron(down, across)

    def filter(self, w: tf.Tensor) -> tf.Tensor:
        u = apply(self.of_taps(), w)
        return tf.reshape(u, [self.rows.points, 1, self.columns.points, *w.shape[2:]])

    def output(self, v: tf.Tensor, u: tf.Tensor) -> tf.Tensor:
        """y, from the transformed x and w."""
        return self.back("outputs", tf.raw_ops.BatchMatMulV2(x=v, y=u))

    def input_gradient(self, z: tf.Tensor, u: tf.Tensor) -> tf.Tensor:
        """dx, from the transformed dy and w."""
        return self.back("inputs", tf.raw_ops.BatchMatMulV2(x=z, y=u, adj_y=True))

    def filter_gradient(self, v: tf.Tensor, z: tf.Tensor) -> tf.Tensor:
        """dw, from the transformed x and dy."""
        du = tf.raw_ops.BatchMatMulV2(x=v, y=z, adj_x=True)
        by_row = self.of_taps().reshape(self.rows.points, 1, self.columns.points, -1)
        taps = by_row.repeat(self.rows.tiles, 1).reshape(
            -1, by_row.shape[-1]
        )  # also adds up the rows of tiles
        return tf.reshape(apply(taps.T, du), [self.rows.taps, self.columns.taps, *du.shape[-2:]])
