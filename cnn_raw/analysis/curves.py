"""Loss and accuracy against epochs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.ticker import MaxNLocator

from cnn_raw.analysis.canvas import BLUE, ORANGE, canvas

SERIES = (("train", "training", BLUE), ("val", "validation", ORANGE))


def draw_curves(
    history: Sequence[Mapping[str, Any]], path: Path | str, metrics: Sequence[str] = ("loss", "accuracy")
) -> None:
    """Draws the rows of metrics.jsonl as a PNG. Every run waits for it, so the axes are placed by hand."""
    with canvas(path, 4 * len(metrics), 3.2, crop=False) as figure:
        for panel, metric in enumerate(metrics):
            place = ((panel + 0.17) / len(metrics), 0.15, 0.79 / len(metrics), 0.75)
            axes = figure.add_axes(place, title=metric.capitalize(), xlabel="epoch")
            for split, label, colour in SERIES:
                key = f"{split}_{metric}"
                if points := {row["epoch"]: row[key] for row in history if row[key] is not None}:
                    style = "o-" if len(points) <= 40 else "-"
                    axes.plot([*points], [*points.values()], style, c=colour, ms=3, label=label)
            axes.xaxis.set_label_coords(0.5, -0.12)
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
            axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
            axes.grid(axis="y")
            if metric == "accuracy":
                axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
        if axes.lines:
            axes.legend(loc="best")
