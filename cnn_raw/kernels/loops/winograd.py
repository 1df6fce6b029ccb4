"""Winograd's convolution and its filter gradient, on a block of tiles at a time, which stays in the cache."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from cnn_raw.kernels.loops.arrays import Array, Endless, padded, scratch, table
from cnn_raw.kernels.loops.code import LANES, Code, Index
from cnn_raw.kernels.loops.product import panel_width, product
from cnn_raw.kernels.loops.transforms import back, forth, transforms, weighted


class Tiling(NamedTuple):
    tile: tuple[int, int]  # outputs, down and across
    before: tuple[int, int]  # zeros ahead of the first input
    block: int  # the most tiles that are transformed together


class Tiles:
    """The tiles that cover the images y, in equal blocks. The last block may run past the last image."""

    def __init__(self, code: Code, tiling: Tiling, w: Array, y: Array) -> None:
        self.code, self.tiling = code, tiling
        self.down, self.across = (transforms(*pair) for pair in zip(tiling.tile, w.shape, strict=False))
        self.points = len(self.down.taps), len(self.across.taps)
        self.rows, self.columns = (math.ceil(n / m) for n, m in zip(y.shape[1:3], tiling.tile, strict=True))
        total = y.shape[0] * self.rows * self.columns
        self.block = math.ceil(total / math.ceil(total / tiling.block))
        self.blocks = code.range(total, self.block)

    def scratch(self, channels: int) -> Array:
        """[point, tile, channel]"""
        return scratch(self.code, math.prod(self.points), self.block, padded(channels))

    def corners(self, first: Index) -> Iterator[tuple]:
        """Each tile of a block: its number there, its image, and its first row and column."""
        for t in self.code.range(self.block):
            rest, column = divmod(first + t, self.columns)
            n, row = divmod(rest, self.rows)
            yield t, n, row * self.tiling.tile[0], column * self.tiling.tile[1]

    def transform(self, side: str, images: Array, first: Index, channel: Index, result: Array) -> None:
        """result[:, t] = M @ tile t @ M.T, for the channels from `channel` on."""
        code, (down, across) = self.code, (getattr(axis, side) for axis in (self.down, self.across))
        up, back_by = self.tiling.before if side == "inputs" else (0, 0)
        half = scratch(code, down.shape[1], len(across), LANES)
        for t, n, top, left in self.corners(first):
            for c in code.range(result.shape[-1], LANES):
                for i in code.range(down.shape[1]):
                    row = [images[n, top + i + -up, left + (j - back_by), channel + c] for j in range(across.shape[1])]
                    for q, value in enumerate(forth(across, row)):
                        half[i, q, 0] = value
                for q in code.range(len(across)):
                    for p, value in enumerate(forth(down, [half[i, q, 0] for i in range(down.shape[1])])):
                        result[q + p * len(across), t, c] = value

    def restore(self, products: Array, first: Index, channel: Index, y: Array) -> None:
        """Tile t of y = A.T @ products[:, t] @ A."""
        code, down, across = self.code, self.down.outputs, self.across.outputs
        half = scratch(code, down.shape[1], len(across), LANES)
        for t, n, top, left in self.corners(first):
            for c in code.range(products.shape[-1], LANES):
                for q in code.range(len(across)):
                    column = [products[q + p * len(across), t, c] for p in range(len(down))]
                    for i, value in enumerate(back(down, column)):
                        half[i, q, 0] = value
                for i in code.range(down.shape[1]):
                    for j, value in enumerate(back(across, [half[i, q, 0] for q in range(len(across))])):
                        y[n, top + i, left + j, channel + c] = value


def winograd(code: Code, tiling: Tiling, x: Array, w: Array, y: Array) -> None:
    """The filter is transformed anew for each block, a row of points at a time: cheaper than fetching it."""
    tiles, (high, wide, channels, filters) = Tiles(code, tiling, w, y), w.shape
    (rows, columns), width, g = tiles.points, panel_width(filters), table(code, tiles.down.taps)
    v, m, u = tiles.scratch(channels), tiles.scratch(width), scratch(code, columns, channels, width)
    x, y = Endless(x), Endless(y)
    for first in tiles.blocks:
        tiles.transform("inputs", x, first, 0, v)
        for panel in code.range(filters, width):
            for p in code.range(rows):
                weights = [g.one(p, i) for i in range(high)]
                for c in code.range(channels):
                    for k in code.range(width, LANES):
                        row = [weighted(weights, [w[i, j, c, panel + k] for i in range(high)]) for j in range(wide)]
                        for q, value in enumerate(forth(tiles.across.taps, row)):
                            u[q, c, k] = value
                for q in code.range(columns):
                    point = p * columns + q
                    for t, k, total in product(
                        code, tiles.block, (channels,), width, lambda t, c: v.one(point, t, c), lambda c, k: u[q, c, k]
                    ):
                        m[point, t, k] = total
            tiles.restore(m, first, panel, y)


def winograd_filter_gradient(code: Code, tiling: Tiling, x: Array, dy: Array, dw: Array) -> None:
    """dw = G.T @ (the sum over tiles of (B @ x @ B.T) * (A @ dy @ A.T)) @ G."""
    tiles, (high, wide, channels, filters) = Tiles(code, tiling, dw, dy), dw.shape
    (rows, columns), width, g = tiles.points, panel_width(filters), table(code, tiles.down.taps)
    v, z, du = tiles.scratch(channels), tiles.scratch(width), scratch(code, columns, channels, width)
    x, dy = Endless(x), Endless(dy)
    dw.clear()
    for first in tiles.blocks:
        tiles.transform("inputs", x, first, 0, v)
        for panel in code.range(filters, width):
            tiles.transform("outputs", dy, first, panel, z)
            for p in code.range(rows):
                for q in code.range(columns):
                    point = p * columns + q
                    for c, k, total in product(
                        code, channels, (tiles.block,), width, lambda c, t: v.one(point, t, c), lambda t, k: z[point, t, k]
                    ):
                        du[q, c, k] = total
                weights = [g.one(p, i) for i in range(high)]
                for c in code.range(channels):
                    for k in code.range(width, LANES):
                        row = back(tiles.across.taps, [du[q, c, k] for q in range(columns)])
                        for i, j in np.ndindex(high, wide):
                            dw[i, j, c, panel + k] += weights[i] * row[j]
