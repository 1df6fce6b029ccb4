"""Whether recipes differ by more than their seeds do, and the tables and figures that show it."""

import csv
import io
import json
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit  # scipy.stats takes several times as long to import

from cnn_raw.analysis.prediction import as_text
from cnn_raw.analysis.scores import UPPER, Estimate
from cnn_raw.data.readers.files import has_receipt, receipt
from cnn_raw.errors import UserError
from cnn_raw.figures import make_room
from cnn_raw.figures.comparison import Entry, draw_comparison
from cnn_raw.figures.curves import Curves, draw_together, heading, label
from cnn_raw.records.folder import RunFolder, folder_and_epoch
from cnn_raw.records.sealed import write_atomically
from cnn_raw.text import format_table, printable

MOST_SEEDS = 1000
TABLES = ("comparison.csv", "comparison.md", "comparison.tex")
FIGURES = ("comparison.png", "comparison.pdf", "curves.png", "curves.pdf")
ACCURACIES = ("val_accuracy", "test_accuracy", "test_accuracy_tta")  # shown in percent
SHARED = (  # the fields that decide the validation images and the first seed, which all recipes share
    "data", "label_column", "layout", "limit", "skip_bad", "val_fraction", "split_seed", "seed",
)  # fmt: skip
BUILT_IN = ("train_loss", "train_accuracy", "val_loss", "best_epoch", "epochs", "parameters", "total_seconds")


def is_own(key: str) -> bool:
    """Whether a number of a run is one of its recipe's own metrics."""
    return key not in (*ACCURACIES, *BUILT_IN) and not key.endswith("_images_trained_on")


def critical_t(seeds: Any) -> Any:
    """How many standard errors a difference needs for a verdict.

    Whoever gets no verdict adds seeds and asks again, and each try is another chance of a false one. So no
    try may use all of the 5%: five seeds get 3%, and other numbers less.
    """
    risk = 0.03 * np.minimum(seeds / 5, 5 / seeds)
    return stdtrit(seeds - 1, 1 - risk / 2)


SEEDS = np.arange(2, MOST_SEEDS + 1)
# The least effect that so many seeds find four times in five, as a multiple of the spread.
FOUND = (critical_t(SEEDS) + stdtrit(SEEDS - 1, 0.8)) / np.sqrt(SEEDS)


def seeds_needed(effect: float, spread: float, tried: int) -> int | None:
    """How many seeds give a verdict on `effect` four times in five, or None if that is over MOST_SEEDS.

    It is at least twice the number `tried`, which keeps the tries few.
    """
    enough = SEEDS[(abs(effect) >= spread * FOUND) & (2 * tried <= SEEDS)]
    return int(enough[0]) if len(enough) else None


class Trial(NamedTuple):
    """One recipe's run on one seed."""

    seed: int
    numbers: Mapping[str, Any]  # of the kept epoch, and of the result. Empty if the run diverged
    path: Path = Path()
    settings: Mapping[str, Any] = {}  # those in which the recipes differ


@dataclass(frozen=True)
class Comparison:
    """`print` shows the tables and verdicts, and `save` writes them as files."""

    trials: Mapping[str, Sequence[Trial]]  # by recipe, in the order of the seeds; the first is the baseline
    images: int  # in the validation split
    data: str
    judge: str = "max:val_accuracy"  # what the verdicts go by
    guessing: float = 0.0  # the accuracy of always naming the commonest class

    @property
    def baseline(self) -> str:
        return next(iter(self.trials))

    @property
    def key(self) -> str:
        return self.judge.partition(":")[2]

    def values(self, name: str, key: str | None = None) -> np.ndarray:
        """A recipe's number on each seed, by default the one that is judged. NaN where there is none."""
        return np.array([trial.numbers.get(key or self.key) for trial in self.trials[name]], float)

    def seconds(self, name: str) -> float:
        """The median time of a run."""
        return float(np.median(self.values(name, "total_seconds")))

    def gains(self, name: str) -> np.ndarray:
        return self.values(name) - self.values(self.baseline)

    def spread(self, name: str) -> float:
        """The gains' deviation. A share of the images moves in steps of one, so it is at least that."""
        counts = self.images * np.r_[self.values(name), self.values(self.baseline)]
        step = 1 / self.images if np.allclose(counts, counts.round(), atol=0) else 0
        return max(float(self.gains(name).std(ddof=1)), step)

    def difference(self, name: str) -> Estimate | None:
        """The mean gain, with Student's interval. None for the baseline, or where a value is missing."""
        gains = self.gains(name)
        if name == self.baseline or np.isnan(gains).any():
            return None
        half = float(stdtrit(len(gains) - 1, UPPER)) * self.spread(name) / math.sqrt(len(gains))
        return Estimate(mean := float(gains.mean()), mean - half, mean + half)

    def sign(self, name: str) -> int:
        """1 if `name` is better than the baseline, -1 if it is worse, and 0 if that cannot be told."""
        gains = self.gains(name)
        if not abs(gains.mean()) * math.sqrt(len(gains)) > critical_t(len(gains)) * self.spread(name):
            return 0
        return 1 if (gains.mean() > 0) == self.judge.startswith("max") else -1

    def verdict(self, name: str) -> str:
        """One sentence on `name` against the baseline."""
        difference, seeds = self.difference(name), len(self.trials[name])
        if difference is None:
            gaps = [self.gaps(who) for who in dict.fromkeys((name, self.baseline))]
            return f"No verdict on {name}: {'; '.join(filter(None, gaps)) or 'it is the baseline'}."
        if sign := self.sign(name):
            size = self.number(abs(difference.value), self.key)
            margin = f"{size} points" if self.key in ACCURACIES else f"{size} in {label(self.key)}"
            return f"{name} is {'better' if sign > 0 else 'worse'} than {self.baseline}, by {margin}."
        pair = f"{name} against {self.baseline}"
        if not self.gains(name).any():
            return f"{pair}: cannot tell them apart; they scored the same on every seed."
        needed = seeds_needed(difference.value, self.spread(name), seeds)
        if needed is None:
            return f"{pair}: cannot tell; a difference this small needs over {MOST_SEEDS:,} seeds."
        near = " yet, though the interval is clear of 0" if difference.low * difference.high > 0 else ""
        return f"{pair}: cannot tell{near}; about {needed:,} seeds would."

    def gaps(self, name: str) -> str:
        """Why some of a recipe's values are missing, if they are."""
        missing, trials = np.isnan(self.values(name)).sum(), self.trials[name]
        cause = f"has no {label(self.key)}" if all(trial.numbers for trial in trials) else "diverged"
        return f"{name} {cause} on {missing} of {len(trials)} seeds" if missing else ""

    @cached_property
    def keys(self) -> list[str]:
        """Every number that some trial has."""
        return list(dict.fromkeys(key for run in self.trials.values() for t in run for key in t.numbers))

    def number(self, value: float, key: str, sign: str = "") -> str:
        """An accuracy in percent. Anything else gets the places that give its largest value four digits."""
        if np.isnan(value):
            return "-"
        if key in ACCURACIES:
            return f"{100 * value:{sign}.2f}"
        largest = np.nanmax(np.abs([self.values(name, key) for name in self.trials])) or 1
        return f"{value:{sign}.{max(3 - math.floor(math.log10(largest)), 0)}f}"

    def summary(self) -> list[list[str]]:
        """A header, then each recipe's mean ± deviation in the accuracies and in the own metrics."""
        keys = dict.fromkeys(["val_accuracy", *(k for k in self.keys if k in ACCURACIES or is_own(k))])
        rows = [["recipe", *(label(key) + " (%)" * (key in ACCURACIES) for key in keys)]]
        for name in self.trials:
            rows.append([name])
            for key in keys:
                values = self.values(name, key)
                mean, deviation = self.number(values.mean(), key), self.number(values.std(ddof=1), key)
                rows[-1].append("-" if mean == "-" else f"{mean} ± {deviation}")
        return rows

    def differences(self) -> list[Sequence[str]]:
        """A header, then each recipe against the baseline, in the number that is judged."""
        key, unit = self.key, "%" * (self.key in ACCURACIES)
        score = "accuracy" if unit else label(key)
        rows: list[Sequence[str]] = [("recipe", score, "deviation", "difference", "95% interval", "seconds")]
        for name in self.trials:
            values, seconds = self.values(name), self.seconds(name)
            mean, deviation = self.number(values.mean(), key), self.number(values.std(ddof=1), key)
            gain = [self.number(value, key, "+") for value in self.difference(name) or ()]
            time = "-" if np.isnan(seconds) else f"{seconds:.1f}"
            rows.append(
                (name, mean + unit * (mean != "-"), deviation, "".join(gain[:1]), " to ".join(gain[1:]), time)
            )
        return rows

    def leaks(self) -> list[str]:
        """A sentence for each split that was not wholly held out."""
        numbers = [trial.numbers for run in self.trials.values() for trial in run]
        return [
            f"The weights were trained on up to {seen:,} of the {split} images, which flatters those scores."
            for prefix, split in (("val", "validation"), ("test", "test"))
            if (seen := max(found.get(f"{prefix}_images_trained_on", 0) for found in numbers))
        ]

    def __str__(self) -> str:
        seeds, summary = len(self.trials[self.baseline]), self.summary()
        title = f"{seeds} paired seeds on {self.images:,} validation images of {self.data}"
        title += ", in percentage points" * (self.key in ACCURACIES)
        verdicts = [self.verdict(name) for name in self.trials if name != self.baseline]
        verdicts += [
            f"{name} does no better than guessing. Lower its learning rate, or see its report."
            for name in self.trials
            if self.values(name, "val_accuracy").mean() <= self.guessing + 1e-9
        ]
        means = ["Mean ± deviation over the seeds\n" + format_table(summary)] if len(summary[0]) > 2 else []
        closing = "\n".join(map(printable, [*verdicts, *self.leaks()]))
        return "\n\n".join([printable(title), format_table(self.differences()), *means, closing])

    def csv(self, folder: Path | str = ".") -> str:
        """A row a trial. The column `run` gives its folder, from `folder`."""
        settings = list(dict.fromkeys(key for run in self.trials.values() for key in run[0].settings))
        rows: list[list[Any]] = [["recipe", "seed", *settings, "diverged", *self.keys, "run"]]
        for name, trials in self.trials.items():
            for seed, numbers, path, own in trials:
                cells = [*map(own.get, settings), int(not numbers), *map(numbers.get, self.keys)]
                rows.append([name, seed, *cells, Path(os.path.relpath(path, folder)).as_posix()])
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(
            [cell if isinstance(cell, int | float | None) else as_text(printable(cell)) for cell in row]
            for row in rows
        )
        return text.getvalue()

    def markdown(self) -> str:
        header, *rows = ([markdown_text(cell) for cell in row] for row in self.summary())
        rule = [":--", *["--:"] * (len(header) - 1)]
        table = "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))
        return f"{table}\n{markdown_text(self.caption())}\n"

    def latex(self) -> str:
        """A `tabular` that needs no package."""
        summary = self.summary()
        header, *rows = (" & ".join(map(latex_text, row)) + r" \\" for row in summary)
        begin = rf"\begin{{tabular}}{{l{'r' * (len(summary[0]) - 1)}}}"
        lines = [begin, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}"]
        return "\n".join([f"% {printable(self.caption())}", *lines, ""])

    def caption(self) -> str:
        seeds = len(self.trials[self.baseline])
        about = f"Mean and standard deviation over {seeds} seeds, on {Path(self.data).name or self.data}."
        return " ".join([about, *self.leaks()])

    def save(self, out: Path | str) -> list[Path]:
        """Writes TABLES and FIGURES into the folder `out`."""
        make_room_for_comparison(folder := Path(out).expanduser())
        for name, text in zip(TABLES, (self.csv(folder), self.markdown(), self.latex()), strict=True):
            write_atomically(folder / name, text)
            write_atomically(*receipt(folder / name, text.encode()))
        entries = [
            Entry(name, self.values(name), self.difference(name), self.sign(name), self.seconds(name))
            for name in self.trials
        ]
        whole = {
            name: [trial.path for trial in trials if trial.numbers] for name, trials in self.trials.items()
        }
        paths = [folder / name for name in FIGURES]
        draw_comparison(entries, paths[:2], heading(self.key), percent=self.key in ACCURACIES)
        plot_runs(whole, *paths[2:])
        return [*(folder / name for name in TABLES), *paths]


def markdown_text(cell: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~^$]", r"\\\g<0>", printable(cell))


LATEX = {"\\": "textbackslash", "~": "textasciitilde", "^": "textasciicircum", "<": "textless"}
LATEX |= {">": "textgreater", "|": "textbar"}


def latex_text(cell: str) -> str:
    """A bracket or a star is braced, as it would be read as a part of the line break before it."""
    escapes = {c: rf"\{name}{{}}" for c, name in LATEX.items()} | {c: "\\" + c for c in "&%$#_{}"}
    escapes |= {c: f"{{{c}}}" for c in "[*"} | {"±": r"$\pm$"}
    return re.sub(r"^-(?=\d)", "$-$", "".join(escapes.get(c, c) for c in printable(cell)))


def make_room_for_comparison(folder: Path) -> None:
    """Refuses a folder in which a file of the user's would be replaced. A table that was edited is theirs."""
    for table in (folder / name for name in TABLES):
        if table.exists() and not has_receipt(table):
            raise UserError(f"{table} is not as compare wrote it. Move it, or choose another --out")
    make_room(*(folder / name for name in FIGURES))


def plot_runs(runs: Mapping[str, Any] | Iterable[Path | str], *files: Path | str) -> None:
    """Draws the curves of run folders on one plot, into each of `files`, which end in .png or .pdf.

    A mapping names the lines. A name that is given a list of folders gets their mean and deviation.
    """
    paths = [Path(file).expanduser() for file in files]
    if not paths or any(path.suffix.lower() not in (".png", ".pdf") for path in paths):
        raise UserError("give plot_runs a file to draw into, whose name ends in .png or .pdf")
    named = runs if isinstance(runs, Mapping) else {os.fspath(run): run for run in runs}
    curves = {
        str(name): [read_curves(folder) for folder in (given if isinstance(given, list | tuple) else [given])]
        for name, given in named.items()
    }
    make_room(*paths)
    draw_together(curves, paths)


def read_curves(run: Path | str) -> Curves:
    """Reads the run's tables only, so it executes none of its code."""
    (folder := RunFolder(folder_and_epoch(run)[0])).require_run()
    tables = []
    for path in (folder.path / "metrics.jsonl", folder.path / "losses.jsonl"):
        try:
            tables.append(
                [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []
            )
        except ValueError:
            raise UserError(f"{path} is damaged. train --resume writes it again") from None
    if not tables[0]:
        raise UserError(f"{folder.path} has no metrics.jsonl, so it has no curves. Has it finished an epoch?")
    return Curves(*tables)
