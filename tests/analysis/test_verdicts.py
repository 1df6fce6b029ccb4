"""The statistics of `compare`, against SciPy and against simulation."""

import csv
import io
import re

import numpy as np
import pytest
from scipy import stats

from cnn_raw.analysis.comparison import Comparison, Trial, critical_t, seeds_needed

BASE = np.array([0.70, 0.75, 0.80, 0.72, 0.78])


def compared(first, second, images=10_000, key="val_accuracy", **fields):
    trials = {
        name: [Trial(seed, {} if np.isnan(v) else {key: v}) for seed, v in enumerate(values)]
        for name, values in (("a", first), ("b", second))
    }
    return Comparison(trials, images, "data", **fields)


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
        ([0.02, 0.001, 0.01, 0.005, 0.014], r"cannot tell yet, though the interval is clear of 0; about 1\d"),
        ([0, 0, 0, 0, 0], r"the same on every seed"),
        ([0.1, np.nan, 0.1, np.nan, 0.1], r"b diverged on 2 of 5 seeds"),
    ],
)
def test_verdicts(gains, words):
    assert re.search(words, str(compared(BASE, BASE + gains)))


def test_gaining_one_image_twice_proves_nothing():
    assert "cannot tell; about" in compared([0.5, 0.6], [0.6, 0.7], images=10).verdict("b")


def test_an_own_metric_is_judged_in_its_own_units_and_direction():
    drift = 1e-5 * BASE
    lower = compared(
        drift, drift - [1e-6, 1.1e-6, 0.9e-6, 1e-6, 1e-6], 100, "val_drift", judge="min:val_drift"
    )
    assert lower.verdict("b") == "b is better than a, by 0.000001000 in validation drift."


@pytest.mark.parametrize("first_try", [2, 3, 5, 10])
def test_following_the_advice_to_the_end_gives_a_false_verdict_at_most_one_time_in_twenty(first_try):
    """Equal recipes. More seeds are added to the earlier ones for as long as a number is advised."""
    rng, false, comparisons = np.random.default_rng(first_try), 0, 3000
    for _ in range(comparisons):
        gains, seeds = rng.standard_normal(1000), first_try
        while seeds:
            mean, spread = gains[:seeds].mean(), gains[:seeds].std(ddof=1)
            if abs(mean) * seeds**0.5 > critical_t(seeds) * spread:
                false += 1
                break
            seeds = seeds_needed(mean, spread, seeds)
    assert 0.01 < false / comparisons <= 0.05


def test_the_verdict_and_its_advice_follow_that_rule():
    for first, second in np.random.default_rng(0).normal([[0.8], [0.81]], 0.01, (100, 2, 4)):
        verdict, gains = compared(first, second).verdict("b"), second - first
        assert ("cannot tell" in verdict) == (stats.ttest_rel(second, first).pvalue > 0.03 * 4 / 5)
        if advised := re.search(r"about (\d+) seeds", verdict):
            assert int(advised[1]) == seeds_needed(gains.mean(), gains.std(ddof=1), 4) >= 8


@pytest.mark.parametrize("effect", [0.2, -0.5, 1.0])
def test_the_advised_number_of_seeds_finds_the_difference_four_times_in_five(effect):
    seeds = seeds_needed(effect, 1, 2)
    t = stats.ttest_1samp(np.random.default_rng(0).normal(effect, 1, (4000, seeds)), 0, axis=1).statistic
    assert 0.77 <= np.mean(abs(t) > critical_t(seeds)) <= 0.85


def test_a_recipe_that_only_guesses_is_pointed_out():
    text = str(compared(BASE, np.full(5, 0.1), guessing=0.1))
    assert "b does no better than guessing" in text and "a does no" not in text


def table_of(*names):
    numbers = [{"val_accuracy": 0.5 + k / 10, "val_gap_1": -1.0 - k, "val_loss": 1.0} for k in range(2)]
    trials = {name: [Trial(k, numbers[k], settings={"note": name}) for k in range(2)] for name in names}
    return Comparison(trials, 100, "/home/me/photos")


def test_the_tables_for_a_paper_hold_mean_and_deviation():
    table = table_of("a", "b")
    assert table.markdown().splitlines()[:3] == [
        r"| recipe | validation accuracy (%) | validation gap\_1 |",
        "| :-- | --: | --: |",
        "| a | 55.00 ± 7.07 | -1.500 ± 0.707 |",
    ]
    assert r"a & 55.00 $\pm$ 7.07 & $-$1.500 $\pm$ 0.707 \\" in table.latex().splitlines()
    assert "/home" not in table.markdown() + table.latex()


def test_names_stay_text_in_every_table():
    table = table_of("=1+1", "[a|b]\n<i>*", r"\input{x}_50%&#$^~")
    rows = list(csv.DictReader(io.StringIO(table.csv())))
    assert [rows[0][key] for key in ("recipe", "note", "val_gap_1")] == ["'=1+1", "'=1+1", "-1.0"]
    assert len(rows) == 6
    assert r"| \[a\|b\]\\n\<i\>\* |" in table.markdown()
    assert r"\textbackslash{}input\{x\}\_50\%\&\#\$\textasciicircum{}\textasciitilde{} &" in table.latex()
    assert "\n{[}a" in table.latex()
