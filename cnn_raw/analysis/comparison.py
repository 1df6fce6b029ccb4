"""Whether recipes differ by more than their seeds do."""

import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from scipy.special import stdtrit  # scipy.stats takes several times as long to import

from cnn_raw.analysis.scores import UPPER, Estimate, percent
from cnn_raw.figures.comparison import Entry, draw_comparison
from cnn_raw.text import format_table, printable

MOST_SAMPLES = 1000


def deviation(values: np.ndarray) -> float:
    """The sample's standard deviation."""
    return float(values.std(ddof=1))


def mean_of(values: np.ndarray, spread: float) -> Estimate:
    """Student's interval for the mean of n >= 2 values with that deviation: mean +- t * spread / sqrt(n)."""
    mean, n = float(values.mean()), len(values)
    half = float(stdtrit(n - 1, UPPER)) * spread / math.sqrt(n)
    return Estimate(mean, mean - half, mean + half)


def samples_needed(effect: float, spread: float) -> int | None:
    """How many samples give a mean of `effect` an interval clear of 0, four times in five. None if too many.

    That is the least n with |effect| * sqrt(n) / spread >= t(0.975) + t(0.8).
    """
    n = np.arange(2, MOST_SAMPLES + 1)
    enough = n[abs(effect) * np.sqrt(n) >= spread * (stdtrit(n - 1, UPPER) + stdtrit(n - 1, 0.8))]
    return int(enough[0]) if len(enough) else None


@dataclass(frozen=True)
class Comparison:
    """Each array has one value a seed, and NaN where the run diverged. `print` shows a table and verdicts."""

    accuracy: dict[str, np.ndarray]  # on validation, by recipe; the first is the baseline
    seconds: dict[str, np.ndarray]
    images: int  # in the validation split
    data: str
    folders: dict[str, Path] = field(default_factory=dict)  # each holds a recipe's runs, as seed_N
    guessing: float = 0.0  # the accuracy of always naming the commonest class

    @property
    def baseline(self) -> str:
        return next(iter(self.accuracy))

    def gains(self, name: str) -> np.ndarray:
        """Accuracy minus the baseline's, seed by seed."""
        return self.accuracy[name] - self.accuracy[self.baseline]

    def spread(self, name: str) -> float:
        """The gains' deviation. Accuracy moves in steps of one image, so equal gains do not prove it is 0."""
        return max(deviation(self.gains(name)), 1 / self.images)

    def difference(self, name: str) -> Estimate | None:
        """The mean gain with its paired interval. None for the baseline, or if either recipe diverged."""
        if name == self.baseline or np.isnan(self.gains(name)).any():
            return None
        return mean_of(self.gains(name), self.spread(name))

    def verdict(self, name: str) -> str:
        """One sentence on `name` against the baseline."""
        difference, seeds = self.difference(name), len(self.accuracy[name])
        pair = f"{name} against {self.baseline}"
        if difference is None:
            failures = {who: np.isnan(self.accuracy[who]).sum() for who in (name, self.baseline)}
            found = [f"{who} diverged on {n} of {seeds} seeds" for who, n in failures.items() if n]
            return f"No verdict on {name}: {'; '.join(found)}."
        if difference.low > 0 or difference.high < 0:
            word = "better" if difference.value > 0 else "worse"
            return f"{name} is {word} than {self.baseline}, by {100 * abs(difference.value):.2f} points."
        if not self.gains(name).any():
            return f"{pair}: cannot tell them apart; they scored the same on every seed."
        needed = samples_needed(difference.value, self.spread(name))
        if needed is None:
            return f"{pair}: cannot tell; a difference this small needs over {MOST_SAMPLES:,} seeds."
        return f"{pair}: cannot tell; about {needed:,} seeds would."

    def draw(self, path: Path) -> None:
        entries = []
        for name, scores in self.accuracy.items():
            gain = self.difference(name)
            sign = (gain.low > 0) - (gain.high < 0) if gain else 0
            entries.append(Entry(name, scores, gain, sign, float(np.median(self.seconds[name]))))
        draw_comparison(entries, path, "Validation accuracy", percent=True)

    def __str__(self) -> str:
        rows = [("recipe", "accuracy", "deviation", "difference", "95% interval", "seconds")]
        for name, values in self.accuracy.items():
            gain, seconds = self.difference(name), np.median(self.seconds[name])
            rows.append(
                (
                    name,
                    percent(values.mean(), 2),
                    "-" if np.isnan(values).any() else f"{100 * deviation(values):.2f}",
                    f"{100 * gain.value:+.2f}" if gain else "",
                    f"{100 * gain.low:+.2f} to {100 * gain.high:+.2f}" if gain else "",
                    "-" if np.isnan(seconds) else f"{seconds:.1f}",
                )
            )
        seeds = len(self.accuracy[self.baseline])
        title = (
            f"{seeds} paired seeds on {self.images:,} validation images of {self.data}, in percentage points"
        )
        verdicts = [printable(self.verdict(name)) for name in self.accuracy if name != self.baseline]
        verdicts += [
            f"{printable(name)} does no better than guessing. Lower its learning rate, or see its report."
            for name, values in self.accuracy.items()
            if values.mean() <= self.guessing + 1e-9
        ]
        return "\n\n".join([printable(title), format_table(rows), "\n".join(verdicts)])
