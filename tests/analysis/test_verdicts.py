"""The statistics of `compare`, against SciPy and against simulation."""

import re

import numpy as np
import pytest
from scipy import stats

from cnn_raw.analysis.comparison import Comparison, samples_needed

BASE = np.array([0.70, 0.75, 0.80, 0.72, 0.78])


def compared(first, second, images=10_000):
    accuracy = {"a": np.array(first), "b": np.array(second)}
    return Comparison(accuracy, dict.fromkeys(accuracy, np.ones(len(first))), images, "data")


@pytest.mark.parametrize("seeds", [2, 3, 10])
def test_the_interval_is_the_paired_t_interval(seeds):
    first, second = np.random.default_rng(seeds).uniform(0.5, 0.9, (2, seeds))
    expected = stats.ttest_rel(second, first).confidence_interval(0.95)
    assert compared(first, second).difference("b") == pytest.approx((np.mean(second - first), *expected))


@pytest.mark.parametrize(
    ("gains", "words"),
    [
        (
            [0.010, 0.012, 0.009, 0.011, 0.008],
            r"b is better than a, by 1\.00 points",
        ),  # seen only when paired
        ([-0.010, -0.012, -0.009, -0.011, -0.008], r"b is worse than a, by 1\.00 points"),
        ([0.02, -0.01, 0.01, -0.005, 0.01], r"cannot tell; about \d+ seeds would"),
        ([0.02, -0.02, 0.01, -0.01, 0.0001], r"cannot tell; .* over 1,000 seeds"),
        ([0, 0, 0, 0, 0], r"the same on every seed"),
        ([0.1, np.nan, 0.1, np.nan, 0.1], r"b diverged on 2 of 5 seeds"),
    ],
)
def test_verdicts(gains, words):
    assert re.search(words, str(compared(BASE, BASE + gains)))


def test_gaining_one_image_twice_proves_nothing():
    assert "cannot tell; about" in compared([0.5, 0.6], [0.6, 0.7], images=10).verdict("b")


def test_equal_recipes_are_told_apart_one_time_in_twenty_and_a_doubt_asks_for_more_seeds():
    scores = np.random.default_rng(0).normal(0.8, 0.01, (1000, 2, 4))
    verdicts = [compared(*pair).verdict("b") for pair in scores]
    assert 30 <= sum("cannot tell" not in verdict for verdict in verdicts) <= 70
    assert min(int(n) for n in re.findall(r"about (\d+) seeds", " ".join(verdicts))) > 4


@pytest.mark.parametrize("effect", [0.2, -0.5, 1.0])
def test_the_advised_number_of_seeds_finds_the_difference_four_times_in_five(effect):
    gains = np.random.default_rng(0).normal(effect, 1, (4000, samples_needed(effect, 1)))
    assert 0.78 <= np.mean(stats.ttest_1samp(gains, 0, axis=1).pvalue < 0.05) <= 0.85


def test_a_recipe_that_only_guesses_is_pointed_out():
    accuracy = {"a": BASE, "b": np.full(5, 0.1)}
    text = str(Comparison(accuracy, accuracy, 1000, "data", guessing=0.1))
    assert "b does no better than guessing" in text and "a does no" not in text
