"""Winograd's convolution and its filter gradient, on a block of tiles at a time, which stays in the cache."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cnn_raw.kernels.loops.arrays import LINE, Array, padded, scratch, table
from cnn_raw.kernels.loops.code import LANES, PANELS, ROWS, Code, Index
from cnn_raw.kernels.loops.product import pack, panel_width, product
from cnn_raw.kernels.loops.transforms import back, forth, transforms, weighted


class Tiling(NamedTuple):
    tile: tuple[int, ...]  # outputs, down and across
    before: tuple[int, ...]  # zeros ahead of the first input
    block: int  # the most tiles that are transformed together


def count_tiles(sides: Sequence[int], tile: Sequence[int]) -> int:
    return math.prod(math.ceil(n / m) for n, m in zip(sides, tile, strict=True))


class Tiles:
    """The tiles that cover the images y. A row of them is a strip, and a few strips are a block.

    Blocks are equal, so the last may run past the last image.
    """

    def __init__(self, code: Code, tiling: Tiling, w: Array, y: Array) -> None:
        self.code, self.tiling = code, tiling
        self.down, self.across = map(transforms, tiling.tile, w.shape)
        self.points = len(self.down.taps), len(self.across.taps)
        self.in_image, self.in_strip = (
            math.ceil(n / m) for n, m in zip(y.shape[1:3], tiling.tile, strict=True)
        )
        self.strips = y.shape[0] * self.in_image
        blocks = math.ceil(self.strips * self.in_strip / tiling.block / code.parts[ROWS]) * code.parts[ROWS]
        self.in_block = math.ceil(self.strips / blocks)
        self.block = self.in_block * self.in_strip  # tiles

    def transformed(self, channels: int) -> Array:
        """Room for one block: [point, tile, channel]."""
        spare = LINE if padded(channels) % (4 * LINE) == 0 else 0  # or the tiles would evict one another
        room = scratch(self.code, math.prod(self.points), self.block, padded(channels) + spare)
        return room.view((0, 0, 0), *zip((*room.shape[:2], padded(channels)), room.strides, strict=True))

    def halfway(self, channels: int) -> Array:
        """Room for a strip that is transformed along one axis: [point, column, channel]."""
        columns = (self.in_strip - 1) * self.tiling.tile[1] + self.points[1]
        return scratch(self.code, self.points[0], columns, padded(channels))

    def each_strip(self, first: Index) -> Iterator[tuple]:
        """Each strip of a block: the number of its first tile there, its image, and its first row."""
        for s in self.code.range(self.in_block):
            n, place = divmod(first + s, self.in_image)
            yield s * self.in_strip, n, place * self.tiling.tile[0]

    def transformer(self, side: str, images: Array, result: Array) -> Callable[[Index, Index], None]:
        """Sets result[:, t] = M @ tile t @ M.T. M is B for "inputs", and A for "outputs"."""
        code, down, across = self.code, getattr(self.down, side), getattr(self.across, side)
        above, left = self.tiling.before if side == "inputs" else (0, 0)
        half, zeros = self.halfway(result.shape[-1]), scratch(code, 1, *images.shape[2:])
        half.clear()  # its margins stay zero
        zeros.clear()
        columns = range(max(-left, 0), min(images.shape[2], half.shape[1] - left))

        def transform(first_strip: Index, channel: Index) -> None:
            for t, n, top in self.each_strip(first_strip):
                rows = [images.row(n, top + (i - above), zeros) for i in range(down.shape[1])]
                for j, c in code.grid(len(columns), result.shape[-1] // LANES):
                    column = [row[columns.start + j, channel + c * LANES] for row in rows]
                    for u, value in enumerate(forth(down, column)):
                        half[u, columns.start + left + j, c * LANES] = value
                for p, k, c in code.grid(len(down), self.in_strip, result.shape[-1] // LANES):
                    row = [half[p, k * self.tiling.tile[1] + j, c * LANES] for j in range(across.shape[1])]
                    for q, value in enumerate(forth(across, row)):
                        result[p * len(across) + q, t + k, c * LANES] = value

        return transform

    def restore(self, products: Array, first_strip: Index, channel: Index, y: Array) -> None:
        """Tile t of y = A.T @ products[:, t] @ A, from `channel` on."""
        code, (high, wide), vectors = self.code, self.tiling.tile, products.shape[-1] // LANES
        half, spare = self.halfway(products.shape[-1]), scratch(code, 1, *y.shape[2:])
        for t, n, top in self.each_strip(first_strip):
            for p, k, c in code.grid(self.points[0], self.in_strip, vectors):
                row = [products[p * self.points[1] + q, t + k, c * LANES] for q in range(self.points[1])]
                for j, value in enumerate(back(self.across.outputs, row)):
                    half[p, k * wide + j, c * LANES] = value
            rows = [y.row(n, top + i, spare) for i in range(high)]
            for x, c in code.grid(y.shape[2], vectors):
                column = [half[p, x, c * LANES] for p in range(self.points[0])]
                for target, value in zip(rows, back(self.down.outputs, column), strict=True):
                    target[x, channel + c * LANES] = value


def winograd(code: Code, tiling: Tiling, x: Array, w: Array, y: Array) -> None:
    """y = A.T @ (the sum over channels of (G @ w @ G.T) * (B @ x @ B.T)) @ A.

    The transformed filter u would overflow the cache, so each block makes it anew, a row of points at a time.
    """
    tiles, (high, wide, channels, filters) = Tiles(code, tiling, w, y), w.shape
    (rows, columns), width, g = tiles.points, panel_width(filters), table(code, tiles.down.taps)
    v, m, u = tiles.transformed(channels), tiles.transformed(width), scratch(code, columns, channels, width)
    q: Index
    k: Index
    packed = scratch(code, high * wide, channels, width)  # a panel of w
    packed = packed.view(
        (0, 0, 0), (high, wide * packed.strides[0]), (wide, packed.strides[0]), (channels, width), (width, 1)
    )
    transform_inputs = tiles.transformer("inputs", x, v)
    for first in code.share(ROWS, tiles.strips, tiles.in_block):
        transform_inputs(first, 0)
        for panel in code.share(PANELS, filters, width):
            pack(w, panel, packed)
            for p in code.range(rows):
                weights = [g.one(p, i) for i in range(high)]
                for c in code.range(channels):
                    for k in code.range(width, LANES):
                        taps = [[packed[i, j, c, k] for i in range(high)] for j in range(wide)]
                        row = [weighted(weights, column) for column in taps]
                        for q, value in enumerate(forth(tiles.across.taps, row)):
                            u[q, c, k] = value
                for q in code.range(columns):
                    point = p * columns + q
                    for t, k, total in product(v.part(point), u.part(q)):
                        m[point, t, k] = total
            tiles.restore(m, first, panel, y)


def winograd_input_gradient(code: Code, tiling: Tiling, dy: Array, w: Array, dx: Array) -> None:
    """dx is dy convolved with the filter turned round."""
    before = tuple(taps - 1 - zeros for taps, zeros in zip(w.shape, tiling.before, strict=False))
    winograd(code, tiling._replace(before=before), dy, w.flipped().swapped(), dx)


def winograd_filter_gradient(code: Code, tiling: Tiling, x: Array, dy: Array, dw: Array) -> None:
    """dw = G.T @ (the sum over tiles of (B @ x @ B.T) * (A @ dy @ A.T)) @ G."""
    tiles, (high, wide, channels, filters) = Tiles(code, tiling, dw, dy), dw.shape
    (rows, columns), width, g = tiles.points, panel_width(filters), table(code, tiles.down.taps)
    v, z, du = tiles.transformed(channels), tiles.transformed(width), scratch(code, columns, channels, width)
    sums = scratch(code, padded(filters) // width, channels, high, wide, width)  # dw, a panel at a time
    for panel in code.share(PANELS, sums.shape[0]):
        sums.part(panel).clear()
    transform_inputs, transform_slopes = (
        tiles.transformer("inputs", x, v),
        tiles.transformer("outputs", dy, z),
    )
    for first in code.range(tiles.strips, tiles.in_block):
        transform_inputs(first, 0)
        for panel in code.share(PANELS, sums.shape[0]):
            transform_slopes(first, panel * width)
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
                            sums[panel, c, i, j, k] += weights[i] * row[j]
    for panel in code.share(PANELS, sums.shape[0]):
        for c, down, across in code.grid(*sums.shape[1:4]):
            for k in range(0, width, LANES):
                dw[down, across, c, panel * width + k] = sums[panel, c, down, across, k]
