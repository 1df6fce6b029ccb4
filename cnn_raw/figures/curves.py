"""A run's numbers against epochs, and several runs' on one plot."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from cnn_raw.figures.canvas import BLUE, GREEN, GREY, ORANGE, RED, canvas
from cnn_raw.text import shorten

Rows = Sequence[Mapping[str, Any]]
SPLITS = {"train": "training", "val": "validation", "test": "test"}
BOOKKEEPING = ("epoch", "learning_rate", "train_seconds", "images_per_second")
COLOURS = (BLUE, ORANGE, GREEN, RED, "#762a83", "#35978f", "#8c510a", "#de77ae", GREY, "black")
PANEL = (4, 3.2)  # inches
MOST_MARKERS = 40
# One row between a panel's title and its curves, where it covers none of them.
LEGEND_ABOVE: dict[str, Any] = {
    "loc": "lower center", "bbox_to_anchor": (0.5, 1), "borderaxespad": 0,
    "ncols": 3, "fontsize": 9, "columnspacing": 1, "handlelength": 1.4, "handletextpad": 0.4,
}  # fmt: skip


class Curves(NamedTuple):
    """What a run recorded."""

    history: Rows  # a row an epoch, as in metrics.jsonl
    losses: Rows = ()  # the training loss at fractions of an epoch


def points(rows: Rows, key: str) -> dict[float, float]:
    """The values of `key` by epoch, from the rows in which it is a finite number."""
    values = {row["epoch"]: row.get(key) for row in rows}
    return {epoch: v for epoch, v in values.items() if isinstance(v, int | float) and math.isfinite(v)}


def split_and_metric(key: str) -> tuple[str, str]:
    """Parts "val_loss" into "validation" and "loss". A key such as "sparsity" belongs to no split."""
    prefix, _, metric = key.partition("_")
    return (SPLITS[prefix], metric) if prefix in SPLITS and metric else ("", key)


def label(key: str) -> str:
    """Such as "validation loss"."""
    return " ".join(split_and_metric(key)).strip()


def heading(key: str) -> str:
    """The label, with a capital unless it begins with a name of the user's."""
    words = label(key)
    return words[0].upper() + words[1:] if words != key or key in ("loss", "accuracy") else words


def keys_by_metric(history: Rows) -> dict[str, list[str]]:
    """Such as {"loss": ["train_loss", "val_loss"]}: loss, accuracy, and then the recipe's own metrics."""
    metrics: dict[str, list[str]] = {"loss": [], "accuracy": []}
    for key in dict.fromkeys(key for row in history for key in row):
        if key not in BOOKKEEPING and points(history, key):
            metrics.setdefault(split_and_metric(key)[1], []).append(key)
    return metrics


def draw_curves(
    history: Rows, path: Path | str, losses: Rows = (), *, metrics: Sequence[str] | None = None
) -> None:
    """One run, with a panel for each of `metrics`, by default all that it recorded."""
    shown = {name: keys for name, keys in keys_by_metric(history).items() if not metrics or name in metrics}
    with canvas(path, *figure_size(len(shown)), words=shown, crop=False) as figure:
        for axes, (metric, keys) in zip(add_panels(figure, len(shown)), shown.items(), strict=True):
            if metric == "loss" and (within := points(losses, "train_loss")):
                axes.plot([*within], [*within.values()], c=BLUE, lw=1, alpha=0.4, label="within the epoch")
            for key in keys:
                split, line = split_and_metric(key)[0], points(history, key)
                colour = {"training": BLUE, "validation": ORANGE}.get(split, GREEN)
                axes.plot([*line], [*line.values()], c=colour, label=split, **markers(line))
            finish_panel(axes, heading(metric), metric, title_pad=20)
            if axes.get_legend_handles_labels()[0]:
                axes.legend(**LEGEND_ABOVE)


def draw_together(runs: Mapping[str, Sequence[Curves]], paths: Sequence[Path]) -> None:
    """A colour for each name, and a panel for each key. Runs of one name give a mean and its deviation."""
    rows = [row for group in runs.values() for run in group for row in run.history]
    keys = [key for keys in keys_by_metric(rows).values() for key in keys] or ["train_loss"]
    names, styles = [shorten(name, 60) for name in runs], cycle(line_styles())
    with canvas(paths, *figure_size(len(keys)), words=[*names, *keys]) as figure:
        panels, handles = add_panels(figure, len(keys)), []
        for group, style in zip(runs.values(), styles, strict=False):
            handles.append(Line2D([], [], **style))
            for axes, key in zip(panels, keys, strict=True):
                draw_mean(axes, [points(run.losses, key) or points(run.history, key) for run in group], style)
        for axes, key in zip(panels, keys, strict=True):
            finish_panel(axes, heading(key), split_and_metric(key)[1])
        across = max(int(figure.get_figwidth() / (0.7 + 0.08 * max(map(len, names)))), 1)
        figure.legend(handles, names, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=across)


def draw_mean(axes: Axes, lines: Sequence[Mapping[float, float]], style: Mapping[str, Any]) -> None:
    """Goes only as far as all the lines do, since the mean would jump where one of them stops."""
    epochs = [epoch for epoch in (lines[0] if lines else ()) if all(epoch in line for line in lines)]
    if epochs:
        values = np.array([[line[epoch] for epoch in epochs] for line in lines])
        mean, whole = values.mean(0), all(float(epoch).is_integer() for epoch in epochs)
        axes.plot(epochs, mean, **style, **(markers(epochs) if whole else {}))
        if len(lines) > 1:
            deviation = values.std(0, ddof=1)
            axes.fill_between(epochs, mean - deviation, mean + deviation, fc=style["c"], alpha=0.15)


def line_styles() -> Iterable[dict[str, Any]]:
    return [{"c": colour, "ls": dashes} for dashes in ("-", "--", ":", "-.") for colour in COLOURS]


def markers(epochs: Sequence[float] | Mapping[float, float]) -> dict[str, Any]:
    return {"marker": "o", "ms": 3} if len(epochs) <= MOST_MARKERS else {}


def grid(panels: int) -> tuple[int, int]:
    """Rows and columns."""
    columns = 2 if panels == 4 else min(panels, 3)
    return math.ceil(panels / columns), columns


def figure_size(panels: int) -> tuple[float, float]:
    rows, columns = grid(panels)
    return PANEL[0] * columns, PANEL[1] * rows


def add_panels(figure: Figure, panels: int) -> list[Axes]:
    """Every run waits for its curves, so the axes are placed by hand."""
    rows, columns = grid(panels)
    corners = [((k % columns + 0.17) / columns, 1 - (k // columns + 0.85) / rows) for k in range(panels)]
    return [figure.add_axes((*corner, 0.79 / columns, 0.7 / rows)) for corner in corners]


def finish_panel(axes: Axes, title: str, metric: str, title_pad: float = 6) -> None:
    axes.set_title(shorten(title, 40), pad=title_pad)
    axes.set_xlabel("epoch")
    axes.xaxis.set_label_coords(0.5, -0.12)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    low, high = axes.dataLim.intervaly
    if metric == "loss" and 0 < 30 * low < high:  # the first steps would flatten all that follows
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3) if high < 1e3 * low else (1,), numticks=9))
        axes.yaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(lambda y, _: f"{100 * y:g}%" if metric == "accuracy" else f"{y:g}")
    axes.grid(axis="y")
