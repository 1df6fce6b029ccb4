"""Small pictures with captions, and the grid that shows them."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from cnn_raw.figures.canvas import RED, canvas
from cnn_raw.text import shorten

LARGEST = 160  # pixels a side that a picture keeps


class Tile(NamedTuple):
    """A picture, the lines under it, and whether it shows a wrong prediction."""

    picture: Image.Image
    caption: tuple[str, ...]
    wrong: bool = False


def picture_of(pixels: np.ndarray) -> Image.Image:
    """uint8 [H, W, C] as a small RGB picture. Channels that are not red, green and blue are averaged."""
    shown = pixels if pixels.shape[-1] == 3 else pixels.mean(-1).astype(np.uint8)
    picture = Image.fromarray(shown).convert("RGB")
    picture.thumbnail((LARGEST, LARGEST))
    return picture


def stretch(values: np.ndarray) -> np.ndarray:
    """Maps the least value to 0 and the greatest to 255."""
    values = np.nan_to_num(values.astype(np.float64))
    return (255 * (values - values.min()) / (np.ptp(values) or 1)).astype(np.uint8)


def mosaic(
    pictures: Sequence[Image.Image], columns: int, side: int = 64, gap: int = 4, ground: str = "white"
) -> Image.Image:
    """Lays pictures out in rows, each scaled to fit a square, with its pixels kept sharp."""
    rows, pitch = math.ceil(len(pictures) / columns), side + gap
    sheet = Image.new("RGB", (columns * pitch - gap, rows * pitch - gap), ground)
    for position, picture in enumerate(pictures):
        scale = side / max(picture.size)
        size = (math.ceil(picture.width * scale), math.ceil(picture.height * scale))
        method = Image.Resampling.NEAREST if scale >= 1 else Image.Resampling.BOX
        sheet.paste(picture.resize(size, method), (position % columns * pitch, position // columns * pitch))
    return sheet


def draw_tiles(tiles: Sequence[Tile], path: Path, title: str, columns: int = 8, width: float = 1.1) -> None:
    """Draws the tiles in rows, each `width` inches wide. Wrong ones get a red frame and caption."""
    height = width * max(tile.picture.height / tile.picture.width for tile in tiles)
    across, down = width + 0.2, height + 0.2 + 0.15 * max(len(tile.caption) for tile in tiles)
    size = (min(columns, len(tiles)) * across, math.ceil(len(tiles) / columns) * down)
    with canvas(path, *size, words=(line for tile in tiles for line in tile.caption)) as figure:
        axes = figure.add_axes((0, 0, 1, 1), title=title, frame_on=False, xticks=[], yticks=[])  # in inches
        for position, (picture, caption, wrong) in enumerate(tiles):
            x, y = position % columns * across + 0.1, position // columns * down + 0.05
            bottom = y + width * picture.height / picture.width
            axes.imshow(picture, extent=(x, x + width, bottom, y))
            if wrong:
                axes.fill([x, x + width, x + width, x], [y, y, bottom, bottom], fill=False, ec=RED, lw=3)
            lines = "\n".join(shorten(line, round(14 * across)) for line in caption)
            colour = RED if wrong else "black"
            axes.text(x + width / 2, bottom + 0.06, lines, ha="center", va="top", size=8, color=colour)
        axes.set(xlim=(0, size[0]), ylim=(size[1], 0))
