"""A comparison as one figure, with a row for each recipe."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.ticker import MaxNLocator

from cnn_raw.figures.canvas import BLUE, GREEN, GREY, RED, canvas
from cnn_raw.text import shorten


class Entry(NamedTuple):
    """One recipe's row."""

    name: str
    scores: np.ndarray  # one a seed, and NaN where the run diverged
    difference: Sequence[float] | None  # from the first recipe: the mean, and the ends of its interval
    sign: int  # 1 if it is better, -1 if it is worse, and 0 if that is not known
    seconds: float


def draw_comparison(entries: Sequence[Entry], paths: Sequence[Path], title: str, *, percent: bool) -> None:
    """`title` names the score. With `percent`, scores are shares."""
    panels = {  # title: left edge, width, unit
        shorten(title, 32): (0, 0.36, "%; " * percent + "a line joins one seed"),
        "Difference from the first": (0.41, 0.36, "points, " * percent + "with the 95% interval"),
        "Time": (0.82, 0.18, "median seconds a run"),
    }
    names, rows, unit = [entry.name for entry in entries], np.arange(len(entries)), 100 if percent else 1
    with canvas(paths, 8, 0.5 * len(names) + 0.4, words=[*names, title]) as figure:
        scores, gains, times = (
            figure.add_axes((left, 0, width, 1), title=heading, xlabel=label, yticks=[])
            for heading, (left, width, label) in panels.items()
        )
        values = unit * np.stack([entry.scores for entry in entries])  # [recipes, seeds]
        scores.plot(values, rows, "o-", c=GREY, lw=0.6, ms=4, alpha=0.7)
        scores.plot(values.mean(1), rows, "|", c=BLUE, ms=20, mew=3)
        scores.set_yticks(rows, [shorten(name, 40) for name in names])
        gains.axvline(0, c="black", lw=0.8)
        for row, entry in enumerate(entries):
            if entry.difference:
                (mean, *ends), colour = unit * np.array(entry.difference), (RED, GREY, GREEN)[entry.sign + 1]
                gains.plot(ends, [row, row], "|-", c=colour, lw=2, ms=9, mew=2)
                gains.plot(mean, row, "o", c=colour)
            if np.isnan(entry.scores).any():
                gains.text(0.03, row, "diverged", c=RED, va="center", transform=gains.get_yaxis_transform())
        times.barh(rows, np.nan_to_num([entry.seconds for entry in entries]), 0.5, fc=BLUE)
        for axes in (scores, gains, times):
            axes.set_ylim(len(names) - 0.5, -0.5)
            axes.xaxis.set_major_locator(MaxNLocator(3 if axes is times else 5, steps=[1, 2, 5, 10]))
            axes.grid(axis="x")
