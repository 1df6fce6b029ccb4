"""A comparison as one figure, with a row for each recipe."""

from pathlib import Path

import numpy as np
from matplotlib.ticker import MaxNLocator

from cnn_raw.analysis.canvas import BLUE, GREEN, GREY, RED, canvas
from cnn_raw.analysis.comparison import Comparison
from cnn_raw.text import shorten

PANELS = {  # title: left edge, width, unit
    "Validation accuracy": (0, 0.36, "%; a line joins one seed"),
    "Difference from the first": (0.41, 0.36, "points, with the 95% interval"),
    "Time": (0.82, 0.18, "median seconds a run"),
}


def draw_comparison(comparison: Comparison, path: Path) -> None:
    """A difference is green or red where its interval is clear of 0, and grey where it is not."""
    names, rows = list(comparison.accuracy), np.arange(len(comparison.accuracy))
    with canvas(path, 8, 0.5 * len(names) + 0.4, words=names) as figure:
        scores, gains, times = (
            figure.add_axes((left, 0, width, 1), title=title, xlabel=unit, yticks=[])
            for title, (left, width, unit) in PANELS.items()
        )
        accuracy = 100 * np.stack(list(comparison.accuracy.values()))  # [recipes, seeds]
        scores.plot(accuracy, rows, "o-", c=GREY, lw=0.6, ms=4, alpha=0.7)
        scores.plot(accuracy.mean(1), rows, "|", c=BLUE, ms=20, mew=3)
        scores.set_yticks(rows, [shorten(name, 40) for name in names])
        gains.axvline(0, c="black", lw=0.8)
        for row, name in enumerate(names):
            if gain := comparison.difference(name):
                colour = GREEN if gain.low > 0 else RED if gain.high < 0 else GREY
                gains.plot([100 * gain.low, 100 * gain.high], [row, row], "|-", c=colour, lw=2, ms=9, mew=2)
                gains.plot(100 * gain.value, row, "o", c=colour)
            if np.isnan(accuracy[row]).any():
                gains.text(0.03, row, "diverged", c=RED, va="center", transform=gains.get_yaxis_transform())
        times.barh(rows, np.nan_to_num([np.median(comparison.seconds[name]) for name in names]), 0.5, fc=BLUE)
        for axes in (scores, gains, times):
            axes.set_ylim(len(names) - 0.5, -0.5)
            axes.xaxis.set_major_locator(MaxNLocator(3 if axes is times else 5, steps=[1, 2, 5, 10]))
            axes.grid(axis="x")
