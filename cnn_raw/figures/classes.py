"""Figures with a row for each class. They grow with the number of classes, so their text keeps its size."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.ticker import MaxNLocator, PercentFormatter
from PIL import Image

from cnn_raw.figures.canvas import BLUE, GREEN, GREY, ORANGE, RED, canvas
from cnn_raw.text import shorten

MOST_CLASSES = 100  # in one figure; the tables list them all
MOST_NUMBERED = 20  # classes in a confusion matrix that has room for numbers


class Ranking(NamedTuple):
    picture: Image.Image
    truth: str
    top: dict[str, float]  # the probabilities of the likeliest classes, in falling order


def draw_confusion(
    names: Sequence[str], values: np.ndarray, path: Path, title: str, *, percent: bool = False
) -> None:
    """Rows are true classes and columns predicted ones. `values` counts images, or is in `percent`."""
    names, numbered = [shorten(name) for name in names], len(names) <= MOST_NUMBERED
    side = max(2.4, len(names) * (0.42 if numbered else 0.125), 0 if numbered else 5)
    with canvas(path, side, side, words=names) as figure:
        axes = figure.add_axes((0, 0, 1, 1), title=title, xlabel="predicted", ylabel="true")
        # The square root keeps a few mistakes visible beside a strong diagonal.
        colours = PowerNorm(0.5, 0, 100 if percent else max(values.max(), 1))
        image = axes.imshow(values, cmap="Blues", norm=colours)
        size, upright = 9 if numbered else 7, numbered and max(map(len, names)) <= 4
        axes.set_xticks(range(len(names)), names, size=size, rotation=0 if upright else 90)
        axes.set_yticks(range(len(names)), names, size=size)
        axes.spines[:].set_visible(False)
        if not numbered:
            figure.colorbar(image, figure.add_axes((1 + 0.15 / side, 1 - 3 / side, 0.15 / side, 3 / side)))
            return
        for row, column in np.argwhere(values):
            value = values[row, column]
            text, colour = "<1" if value < 1 else f"{value:.0f}", "white" if colours(value) > 0.6 else "black"
            axes.text(column, row, text, ha="center", va="center", size=8, color=colour)


def draw_class_bars(
    names: Sequence[str], series: Mapping[str, np.ndarray], path: Path, title: str, *, shares: bool = False
) -> None:
    """A group of bars for each class, one bar a series, in up to three panels."""
    names = [shorten(name) for name in names]
    panels = min(math.ceil(len(names) / 25), 3)
    rows, thickness = math.ceil(len(names) / panels), 0.8 / len(series)
    gap = 0.5 + 0.075 * max(len(name.encode()) for name in names)  # inches, for a panel's names
    width, height = (4.2 if panels == 1 else 2.2), max(0.3 * rows, 1.2)
    total = panels * (width + gap) - gap
    largest = 1 if shares else max(values.max() for values in series.values())
    with canvas(path, total, height, words=names) as figure:
        for panel in range(panels):
            part = slice(panel * rows, (panel + 1) * rows)
            axes = figure.add_axes((panel * (width + gap) / total, 0, width / total, 1))
            places = np.arange(len(names[part]))
            for i, (label, values) in enumerate(series.items()):
                offset, colour = (i + 0.5) * thickness - 0.4, (BLUE, ORANGE, GREEN)[i]
                axes.barh(places + offset, np.nan_to_num(values[part]), thickness, color=colour, label=label)
            axes.set_yticks(places, names[part], size=9)
            axes.set(xlim=(0, largest), ylim=(rows - 0.5, -0.5))
            axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=not shares))
            axes.xaxis.set_major_formatter(PercentFormatter(1, 0) if shares else "{x:,.0f}")
            axes.grid(axis="x")
        figure.legend(
            handles=axes.containers, title=title, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3
        )


def draw_top_classes(examples: Sequence[Ranking], path: Path) -> None:
    """Bars beside each picture. The true class is blue, and a wrong first choice red."""
    words = [name for _, truth, top in examples for name in (truth, *top)]
    height = 1.45 * len(examples)
    with canvas(path, 4.6, height, words=words) as figure:
        for row, (picture, truth, top) in enumerate(examples):
            bottom, tall = 1 - (row + 1) / len(examples), 1.05 / height
            axes = figure.add_axes((0, bottom, 1.05 / 4.6, tall))
            axes.imshow(picture)
            axes.set_title(f"true: {shorten(truth)}", size=9, loc="left")
            axes.set_axis_off()
            axes = figure.add_axes((0.58, bottom, 0.42, tall), xlim=(0, 1.25), xticks=[])
            colours = [BLUE if name == truth else GREY if i else RED for i, name in enumerate(top)]
            bars = axes.barh(-np.arange(len(top)), list(top.values()), color=colours)
            axes.bar_label(bars, fmt="{:.0%}", size=8, padding=3)
            axes.set_yticks(-np.arange(len(top)), [shorten(name, 18) for name in top], size=9)
            axes.spines["bottom"].set_visible(False)
