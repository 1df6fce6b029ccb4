"""Loss and accuracy against epochs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.ticker import MaxNLocator, PercentFormatter

from cnn_raw.analysis.canvas import BLUE, ORANGE, canvas

SERIES = (("train", "training", BLUE), ("val", "validation", ORANGE))


def draw_curves(history: Sequence[Mapping[str, Any]], path: Path | str) -> None:
    """Draws the rows of metrics.jsonl as a PNG. Every run waits for it, so the axes are placed by hand."""
    with canvas(path, 8, 3.2, crop=False) as figure:
        for left, metric in ((0.075, "loss"), (0.585, "accuracy")):
            axes = figure.add_axes((left, 0.15, 0.4, 0.75), title=metric.capitalize())
            for split, label, colour in SERIES:
                rows = [row for row in history if row.get(f"{split}_{metric}") is not None]
                if rows:
                    epochs, values = (
                        [row["epoch"] for row in rows],
                        [row[f"{split}_{metric}"] for row in rows],
                    )
                    axes.plot(epochs, values, "o-" if len(rows) <= 40 else "-", c=colour, ms=3, label=label)
            axes.set_xlabel("epoch")
            axes.xaxis.set_label_coords(0.5, -0.12)
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
            axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
            axes.grid(axis="y")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        if axes.lines:
            axes.legend(loc="lower right")
