"""Draws docs/time_to_accuracy.png from the tables of results in docs/recipes.md."""

import re
from pathlib import Path

from matplotlib.ticker import FuncFormatter, NullFormatter

from cnn_raw.figures.canvas import BLUE, ORANGE, canvas

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(
    r"^\| ([^|]+) \| (CIFAR-10|MNIST) \| (\d+)[^|]* \| ([\d.]+)%[^|]* \| ([\d,.]+) \|", re.MULTILINE
)


def main() -> None:
    rows = ROW.findall((DOCS / "recipes.md").read_text().replace("`", ""))
    with canvas(DOCS / "time_to_accuracy.png", 11.5, 4.5) as figure:
        panels = figure.subplots(1, 2, width_ratios=(3, 1))
        for axes, data in zip(panels, ("CIFAR-10", "MNIST"), strict=True):
            for name, _, epochs, accuracy, seconds in (row for row in rows if row[1] == data):
                point = float(seconds.replace(",", "")), float(accuracy)
                colour = ORANGE if name.startswith("fast") else BLUE
                axes.scatter(*point, color=colour)
                label = f"{name} ({epochs})"
                axes.annotate(label, point, (-6, 6), textcoords="offset points", fontsize=9, color=colour)
            axes.set(title=data, xscale="log", xlabel="seconds, whole command")
            axes.xaxis.set(
                major_formatter=FuncFormatter(lambda x, _: f"{x:,.0f}"), minor_formatter=NullFormatter()
            )
            axes.margins(y=0.12)
            axes.set_xlim(8, 4 * axes.get_xlim()[1])
            axes.grid()
        panels[1].set_ylim(99, 100)
        panels[0].set_ylabel("test accuracy, % (epochs in brackets)")


if __name__ == "__main__":
    main()
