"""How well predicted classes match the true ones."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

UPPER = 0.975  # the quantile that leaves 2.5% on each side


class Estimate(NamedTuple):
    """A value and its 95% interval."""

    value: float
    low: float
    high: float


def proportion(hits: int, count: int) -> Estimate:
    """Wilson's interval: all p with |hits / count - p| <= z sqrt(p (1 - p) / count)."""
    z = NormalDist().inv_cdf(UPPER)
    centre = (hits + z**2 / 2) / (count + z**2)
    half = z * math.sqrt(hits * (count - hits) / count + z**2 / 4) / (count + z**2)
    return Estimate(hits / count, max(centre - half, 0.0), min(centre + half, 1.0))


def share(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """part / whole, and NaN where whole is 0."""
    return np.divide(part, whole, out=np.full(part.shape, np.nan), where=whole > 0)


def percent(value: float, digits: int = 1) -> str:
    """Formats a share. One that is undefined becomes a dash."""
    return "-" if np.isnan(value) else f"{value:.{digits}%}"


class Scores:
    """Accuracy with its interval and, as arrays with one value a class:

    precision = hits / times predicted, recall = hits / support, f1 = 2 * hits / (times predicted + support).
    Each is NaN where its divisor is 0; scikit-learn puts 0 there.
    """

    def __init__(self, labels: np.ndarray, predicted: np.ndarray, class_names: Sequence[str]) -> None:
        self.labels, self.predicted, self.class_names = labels, predicted, class_names
        hits, self.support, claimed = (
            np.bincount(classes, minlength=len(class_names))
            for classes in (labels[labels == predicted], labels, predicted)
        )
        self.accuracy = proportion(int(hits.sum()), len(labels))
        self.precision, self.recall = share(hits, claimed), share(hits, self.support)
        self.f1 = share(2 * hits, claimed + self.support)
        self.macro_f1 = float(np.nanmean(self.f1))

    def failure(self) -> str:
        """A sentence if the network names one class for nearly everything, or only guesses; or else ""."""
        present = np.count_nonzero(self.support)
        favourite = int(np.bincount(self.predicted).argmax())
        given, deserved = np.mean(self.predicted == favourite), np.mean(self.labels == favourite)
        guesses = present > 1 and np.nanmean(self.recall) <= 1.2 / present  # chance is 1 / present
        if present > 1 and given >= 0.9 and (guesses or deserved < 0.5):
            return f"The run has collapsed: it calls {given:.0%} of the images {self.class_names[favourite]}."
        return "The run does little better than guessing, if at all." if guesses else ""

    def weakest(self, most: int) -> np.ndarray:
        """The `most` classes with the lowest F1, in class order."""
        return np.sort(np.argsort(self.f1, kind="stable")[:most])

    def confusion(self, classes: np.ndarray | None = None) -> np.ndarray:
        """counts[i, j] = images of class i that were predicted as j. `classes` picks rows and columns."""
        classes = np.arange(len(self.class_names)) if classes is None else classes
        place = np.full(len(self.class_names), len(classes))  # the others gather in a last row and column
        place[classes] = np.arange(len(classes))
        counts = np.zeros((len(classes) + 1,) * 2, np.int64)
        np.add.at(counts, (place[self.labels], place[self.predicted]), 1)
        return counts[:-1, :-1]

    def commonest_mistakes(self, most: int = 10) -> list[tuple[str, str, int]]:
        """The largest cells off the confusion matrix's diagonal, as (true, predicted, images)."""
        wrong = np.stack([self.labels, self.predicted], 1)[self.labels != self.predicted]
        pairs, counts = np.unique(wrong, axis=0, return_counts=True)
        order, names = np.argsort(-counts, kind="stable")[:most], self.class_names
        return [(names[pairs[i, 0]], names[pairs[i, 1]], int(counts[i])) for i in order]

    def by_class(self) -> list[tuple[str, ...]]:
        """A header, then a row of text for each class."""
        rows = zip(self.class_names, self.precision, self.recall, self.f1, self.support, strict=True)
        header = ("class", "precision", "recall", "F1", "images")
        return [header, *((name, *map(percent, shares), f"{count:,}") for name, *shares, count in rows)]
