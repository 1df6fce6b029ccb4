"""Winograd's convolution and its filter gradient, on a block of tiles at a time, which stays in the cache."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cnn_raw.kernels.loops.arrays import Array, Endless, padded, scratch, table
from cnn_raw.kernels.loops.code import LANES, Code, Index
from cnn_raw.kernels.loops.product import panel_width, product
from cnn_raw.kernels.loops.transforms import back, forth, transforms, weighted


class Tiling(NamedTuple):
    tile: tuple[int, ...]  # outputs, down and across
    before: tuple[int, ...]  # zeros ahead of the first input
    block: int  # the most tiles that are transformed together


def count_tiles(sides: Sequence[int], tile: Sequence[int]) -> int:
    return math.prod(math.ceil(n / m) for n, m in zip(sides, tile, strict=True))


class Tiles:
    """The tiles that cover the images y, in equal blocks. The last block may run past the last image."""

    def __init__(self, code: Code, tiling: Tiling, w: Array, y: Array) -> None:
        self.code, self.tiling = code, tiling
        self.down, self.across = map(transforms, tiling.tile, w.shape)
        self.points = len(self.down.taps), len(self.across.taps)
        self.in_image = count_tiles(y.shape[1:3], tiling.tile)
        self.in_row = math.ceil(y.shape[2] / tiling.tile[1])
        self.count = y.shape[0] * self.in_image
        self.block = math.ceil(self.count / math.ceil(self.count / tiling.block))
        self.half = scratch(code, *self.points, LANES)  # a tile, transformed along one axis

    def transformed(self, channels: int) -> Array:
        """Room for one block: [point, tile, channel]."""
        return scratch(self.code, math.prod(self.points), self.block, padded(channels))

    def corners(self, first: Index) -> Iterator[tuple]:
        """Each tile of a block: its number there, its image, and its first row and column."""
        for t in self.code.range(self.block):
            n, place = divmod(first + t, self.in_image)
            row, column = divmod(place, self.in_row)
            yield t, n, row * self.tiling.tile[0], column * self.tiling.tile[1]

    def transform(self, side: str, images: Array, first: Index, channel: Index, result: Array) -> None:
        """result[:, t] = M @ tile t @ M.T, from `channel` on. M is B for "inputs", and A for "outputs"."""
        code, half, down, across = self.code, self.half, getattr(self.down, side), getattr(self.across, side)
        (_, high), (columns, wide) = down.shape, across.shape
        q: Index
        up, aside = (-zeros for zeros in self.tiling.before) if side == "inputs" else (0, 0)
        for t, n, top, left in self.corners(first):
            for c in code.range(result.shape[-1], LANES):
                for i in code.range(high):
                    row = [images[n, top + up + i, left + aside + j, channel + c] for j in range(wide)]
                    for q, value in enumerate(forth(across, row)):
                        half[i, q, 0] = value
                for q in code.range(columns):
                    for p, value in enumerate(forth(down, [half[i, q, 0] for i in range(high)])):
                        result[p * columns + q, t, c] = value

    def restore(self, products: Array, first: Index, channel: Index, y: Array) -> None:
        """Tile t of y = A.T @ products[:, t] @ A, from `channel` on."""
        code, half, (rows, columns) = self.code, self.half, self.points
        i: Index
        for t, n, top, left in self.corners(first):
            for c in code.range(products.shape[-1], LANES):
                for q in code.range(columns):
                    column = [products[p * columns + q, t, c] for p in range(rows)]
                    for i, value in enumerate(back(self.down.outputs, column)):
                        half[i, q, 0] = value
                for i in code.range(self.tiling.tile[0]):
                    row = [half[i, q, 0] for q in range(columns)]
                    for j, value in enumerate(back(self.across.outputs, row)):
                        y[n, top + i, left + j, channel + c] = value


def winograd(code: Code, tiling: Tiling, x: Array, w: Array, y: Array) -> None:
    """y = A.T @ (the sum over channels of (G @ w @ G.T) * (B @ x @ B.T)) @ A.

    The transformed filter u would overflow the cache, so each block makes it anew, a row of points at a time.
    """
    tiles, (high, wide, channels, filters) = Tiles(code, tiling, w, y), w.shape
    (rows, columns), width, g = tiles.points, panel_width(filters), table(code, tiles.down.taps)
    v, m, u = tiles.transformed(channels), tiles.transformed(width), scratch(code, columns, channels, width)
    q: Index
    for first in code.range(tiles.count, tiles.block):
        tiles.transform("inputs", Endless(x), first, 0, v)
        for panel in code.range(filters, width):
            for p in code.range(rows):
                weights = [g.one(p, i) for i in range(high)]
                for c in code.range(channels):
                    for k in code.range(width, LANES):
                        taps = [[w[i, j, c, panel + k] for i in range(high)] for j in range(wide)]
                        row = [weighted(weights, column) for column in taps]
                        for q, value in enumerate(forth(tiles.across.taps, row)):
                            u[q, c, k] = value
                for q in code.range(columns):
                    point = p * columns + q
                    for t, k, total in product(v.part(point), u.part(q)):
                        m[point, t, k] = total
            tiles.restore(m, first, panel, Endless(y))


def winograd_filter_gradient(code: Code, tiling: Tiling, x: Array, dy: Array, dw: Array) -> None:
    """dw = G.T @ (the sum over tiles of (B @ x @ B.T) * (A @ dy @ A.T)) @ G."""
    tiles, (high, wide, channels, filters) = Tiles(code, tiling, dw, dy), dw.shape
    (rows, columns), width, g = tiles.points, panel_width(filters), table(code, tiles.down.taps)
    v, z, du = tiles.transformed(channels), tiles.transformed(width), scratch(code, columns, channels, width)
    # Whole vectors, since storing part of one is slow before AVX-512.
    sums = scratch(code, high * wide, channels, padded(filters))
    sums.clear()
    for first in code.range(tiles.count, tiles.block):
        tiles.transform("inputs", Endless(x), first, 0, v)
        for panel in code.range(filters, width):
            tiles.transform("outputs", Endless(dy), first, panel, z)
            for p in code.range(rows):
                for q in code.range(columns):
                    point = p * columns + q
                    by_channel = v.view((point, 0, 0), (channels, 1), (tiles.block, v.strides[1]))
                    for c, k, total in product(by_channel, z.part(point)):
                        du[q, c, k] = total
                weights = [g.one(p, i) for i in range(high)]
                for c in code.range(channels):
                    for k in code.range(width, LANES):
                        row = back(tiles.across.taps, [du[q, c, k] for q in range(columns)])
                        for i, j in np.ndindex(high, wide):
                            sums[i * wide + j, c, panel + k] += weights[i] * row[j]
    for down in code.range(high):
        for across in code.range(wide):
            for c in code.range(channels):
                for k in code.range(filters, LANES):
                    dw[down, across, c, k] = sums[down * wide + across, c, k]
