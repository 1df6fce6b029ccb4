"""Pictures of what a trained network does: its filters, feature maps and layer statistics."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import LogNorm, Normalize
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from cnn_raw.analysis.canvas import canvas
from cnn_raw.analysis.gallery import Tile, mosaic, picture_of, stretch
from cnn_raw.analysis.tables import shorten
from cnn_raw.engine.network import named_variables
from cnn_raw.engine.run import Run

STATISTICS = {
    "activation_norm": "Activations (root mean square)",
    "gradient_norm": "Gradients (root mean square)",
    "update_ratio": "Update / weight",
    "dead_units": "Dead units",
}
MOST_FILTERS, MOST_MAPS, MOST_LAYERS = 64, 16, 12


def filter_tiles(run: Run) -> list[Tile]:
    """The first filters that read the image's channels. Each has its own scale, with zero grey."""
    for name, variable in named_variables(run.model).items():
        if variable.shape.rank == 4 and variable.shape[2] == run.input_shape[2] and 0 not in variable.shape:
            bank = np.moveaxis(variable.numpy(), 3, 0)[:MOST_FILTERS]  # [filters, H, W, C]
            scaled = [127.5 + 127.5 * w / (np.abs(w).max() or 1) for w in bank]
            sheet = mosaic([picture_of(w.astype(np.uint8)) for w in scaled], min(len(bank), 8), 48)
            return [Tile(sheet, (f"{name}: {len(bank)} of {variable.shape[3]} filters",))]
    return []


def feature_tiles(run: Run, image: np.ndarray, label: str) -> list[Tile]:
    """The image, then the first channels of its maps at up to a dozen depths. Each map has its own scale."""
    maps = {name: np.asarray(y)[0] for name, y in run.activations(image[None]).items() if len(y.shape) == 4}
    tiles = [Tile(mosaic([picture_of(image)], 1, 268), ("input", label))]
    for position in np.unique(np.linspace(0, len(maps) - 1, MOST_LAYERS).round().astype(int)) if maps else ():
        name, y = list(maps.items())[position]
        channels = [picture_of(stretch(y[..., c, None])) for c in range(min(y.shape[-1], MOST_MAPS))]
        tiles.append(Tile(mosaic(channels, 4), (name, " x ".join(map(str, y.shape)))))
    return tiles


def draw_layer_statistics(history: Sequence[Mapping[str, Any]], path: Path) -> None:
    """For each statistic, a map of layers against epochs. A cell with nothing to measure is white."""
    layers = {name: row for row, name in enumerate(dict.fromkeys(record["layer"] for record in history))}
    epochs, panel = max(record["epoch"] for record in history), max(0.17 * len(layers), 1.3)  # inches
    height = 2 * panel + 0.8
    with canvas(path, 7, height, words=layers) as figure:
        for position, (key, title) in enumerate(STATISTICS.items()):
            values = np.full((len(layers), epochs), np.nan)
            for record in history:
                values[layers[record["layer"]], record["epoch"] - 1] = record[key]  # None becomes NaN
            positive, is_share = values[np.isfinite(values) & (values > 0)], key == "dead_units"
            low, high = (positive.min(), positive.max()) if positive.size else (1, 1)
            scale = (
                Normalize(0, 1) if is_share else LogNorm(low / 3.2, high * 3.2, clip=True)
            )  # over a decade
            left, bottom = position % 2 * 0.52, 0 if position > 1 else 1 - panel / height
            axes = figure.add_axes((left, bottom, 0.35, panel / height), title=title, xlabel="epoch")
            extent = (0.5, epochs + 0.5, len(layers) - 0.5, -0.5)
            shown = values if is_share else np.maximum(values, low / 3.2)  # a zero is darkest, not missing
            image = axes.imshow(shown, norm=scale, aspect="auto", extent=extent)
            axes.set_yticks(range(len(layers)), ["" if position % 2 else shorten(n) for n in layers], size=8)
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
            bar = figure.add_axes((left + 0.365, bottom, 0.018, panel / height))
            ticks, style = (None, "{x:.0%}") if is_share else (LogLocator(numticks=6), "{x:g}")
            figure.colorbar(image, bar, ticks=ticks, format=style)
            bar.yaxis.set_minor_formatter(NullFormatter())
            bar.tick_params(labelsize=8)
