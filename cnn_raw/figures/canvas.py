"""The style of every figure, and how one is saved. No pyplot, so no window and no global state."""

import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from cnn_raw.figures import MARK

BLUE, ORANGE, GREEN, RED, GREY = "#2166ac", "#e08214", "#1b7837", "#c1121f", "#8a8f98"
DPI = 120
STYLE: dict[Any, Any] = {
    "font.size": 10,
    "figure.autolayout": False,  # axes are placed by hand, whatever a matplotlibrc says
    "figure.constrained_layout.use": False,
    "text.parse_math": False,  # a class named $x$ stays text
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.titlesize": 11,
    "axes.titley": 1.0,  # a fixed place saves measuring every tick label once more
    "grid.color": "#e4e6ea",
    "legend.frameon": False,
    "image.interpolation": "nearest",
}


def fonts_for(words: Iterable[str]) -> list[str]:
    """Matplotlib's own font, then installed ones for the characters that it lacks, such as Japanese."""
    families, missing = ["DejaVu Sans"], {ord(c) for word in words for c in word if not c.isascii()}
    regular = [f for f in font_manager.fontManager.ttflist if (f.style, f.weight) == ("normal", 400)]
    for font in sorted(regular, key=lambda f: (f.name != families[0], "Sans" not in f.name, f.name)):
        if not missing:
            break
        if font.name.startswith("Last Resort") or not Path(font.fname).exists():
            continue
        covered = missing & font_manager.get_font(font.fname).get_charmap().keys()
        if covered and font.name not in families:
            families.append(font.name)
        missing -= covered
    if missing:
        note_missing_font()
    return families


@cache  # once is enough
def note_missing_font() -> None:
    print("note: figures show a box for a character that no installed font has", file=sys.stderr)


@contextmanager
def canvas(
    paths: Path | str | Sequence[Path],
    width: float,
    height: float,
    *,
    words: Iterable[str] = (),
    crop: bool = True,
) -> Iterator[Figure]:
    """Yields an empty figure, in inches, and saves it to each path: as a PNG, or as a PDF if it ends so.

    `words` is the users' text that it will show. `crop` fits the edges to the labels, at the price of laying
    them out twice.
    """
    fonts = fonts_for(
        words
    )  # many journals refuse Type 3 fonts, but only a TrueType font can go in as Type 42
    with matplotlib.rc_context(STYLE | {"font.family": fonts, "pdf.fonttype": 42 if len(fonts) == 1 else 3}):
        figure = Figure((width, height), dpi=DPI)
        agg = FigureCanvasAgg(figure)
        yield figure
        about = {"Software": MARK}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            for path in [paths] if isinstance(paths, Path | str) else paths:
                if Path(path).suffix.lower() == ".pdf":
                    figure.savefig(
                        path, bbox_inches="tight", metadata={"Creator": MARK, "CreationDate": None}
                    )
                elif crop:
                    figure.savefig(path, format="png", dpi=DPI, bbox_inches="tight", metadata=about)
                else:
                    agg.print_png(path, metadata=about, pil_kwargs={"compress_level": 3})
