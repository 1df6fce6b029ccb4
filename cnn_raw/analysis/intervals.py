"""95% confidence intervals."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit  # scipy.stats takes several times as long to import

UPPER = 0.975  # the quantile that leaves 2.5% on each side
MOST_SAMPLES = 1000


class Estimate(NamedTuple):
    """A value and its 95% interval."""

    value: float
    low: float
    high: float


def proportion(hits: int, count: int) -> Estimate:
    """Wilson's interval: all p with |hits / count - p| <= z sqrt(p (1 - p) / count)."""
    z = float(ndtri(UPPER))
    centre = (hits + z**2 / 2) / (count + z**2)
    half = z * math.sqrt(hits * (count - hits) / count + z**2 / 4) / (count + z**2)
    return Estimate(hits / count, max(centre - half, 0.0), min(centre + half, 1.0))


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
