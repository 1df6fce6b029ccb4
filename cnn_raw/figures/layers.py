"""Pictures of what a trained network does: its filters, feature maps and layer statistics."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import LogNorm, Normalize
from matplotlib.ticker import LogLocator, MaxNLocator

from cnn_raw.figures.canvas import canvas
from cnn_raw.figures.gallery import Tile, mosaic, picture_of, stretch
from cnn_raw.text import shorten

STATISTICS = {
    "activation_norm": "Activations (root mean square)",
    "gradient_norm": "Gradients (root mean square)",
    "update_ratio": "Update / weight",
    "dead_units": "Dead units",
}
MOST_FILTERS, MOST_MAPS, MOST_LAYERS = 64, 16, 11


def filter_tile(name: str, filters: np.ndarray) -> Tile:
    """The first of the filters [H, W, in, out]. Each has its own scale, with zero grey."""
    bank = np.moveaxis(filters, 3, 0)[:MOST_FILTERS]
    pictures = [picture_of((127.5 + 127.5 * w / (np.abs(w).max() or 1)).astype(np.uint8)) for w in bank]
    sheet = mosaic(pictures, min(len(bank), 8), 48, 10, "lightsteelblue")
    return Tile(sheet, (f"{name}: {len(bank)} of {filters.shape[3]} filters",))


def feature_tiles(image: np.ndarray, label: str, maps: Mapping[str, np.ndarray]) -> list[Tile]:
    """The image, then the first channels of its maps [H, W, C] at several depths, each on its own scale."""
    tiles = [Tile(mosaic([picture_of(image)], 1, 268), ("input", label))]
    for position in np.unique(np.linspace(0, len(maps) - 1, MOST_LAYERS).round().astype(int)) if maps else ():
        name, y = list(maps.items())[position]
        channels = [picture_of(stretch(y[..., c, None])) for c in range(min(y.shape[-1], MOST_MAPS))]
        tiles.append(Tile(mosaic(channels, 4), (name, " x ".join(map(str, y.shape)))))
    return tiles


def draw_statistic(history: Sequence[Mapping[str, Any]], key: str, path: Path) -> None:
    """One of STATISTICS as a map of layers against epochs. A cell with nothing to measure is white."""
    layers = {name: row for row, name in enumerate(dict.fromkeys(record["layer"] for record in history))}
    values = np.full((len(layers), max(record["epoch"] for record in history)), np.nan)
    for record in history:
        values[layers[record["layer"]], record["epoch"] - 1] = record[key]  # None becomes NaN
    scale, ticks, style = Normalize(0, 1), None, "{x:.0%}"
    if key != "dead_units":
        powers = np.log10(values[values > 0]) if (values > 0).any() else np.zeros(1)
        low, high = 10 ** np.floor(powers.min()), 10 ** (np.floor(powers.max()) + 1)
        values = np.maximum(values, low)  # a zero is darkest, not missing
        scale, ticks, style = LogNorm(low, high), LogLocator(numticks=8), "{x:g}"
    with canvas(path, 3.1, max(0.17 * len(layers), 1.3), words=layers) as figure:
        axes = figure.add_axes((0, 0, 0.92, 1), title=STATISTICS[key], xlabel="epoch")
        extent = (0.5, values.shape[1] + 0.5, len(layers) - 0.5, -0.5)
        image = axes.imshow(values, norm=scale, aspect="auto", extent=extent)
        axes.set_yticks(range(len(layers)), [shorten(name) for name in layers], size=8)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        bar = figure.add_axes((0.96, 0, 0.04, 1))
        figure.colorbar(image, bar, ticks=ticks, format=style).minorticks_off()
        bar.tick_params(labelsize=8)


def last_statistics(history: Sequence[Mapping[str, Any]]) -> list[tuple[str, ...]]:
    """A header, then a row of text for each layer in the last epoch."""
    rows: list[tuple[str, ...]] = [("layer", "activations", "gradients", "update", "dead")]
    for record in history:
        if record["epoch"] == history[-1]["epoch"]:
            styles = zip(STATISTICS, (".1e", ".1e", ".1e", ".0%"), strict=True)
            rows.append(
                (record["layer"], *("" if record[k] is None else format(record[k], s) for k, s in styles))
            )
    return rows
