"""Metrics and intervals, against SciPy and against counting one example at a time."""

import math

import numpy as np
import pytest
from scipy import stats

from cnn_raw.analysis.scores import Scores, proportion


@pytest.mark.parametrize("seed", range(20))
def test_scores_equal_a_count_of_each_example(seed):
    rng = np.random.default_rng(seed)
    classes, count = int(rng.integers(2, 12)), int(rng.integers(1, 60))  # small, so that classes go missing
    labels, predicted = rng.integers(classes, size=(2, count))
    pairs = list(zip(labels.tolist(), predicted.tolist(), strict=True))
    scores, defined = Scores(labels, predicted, [f"c{k}" for k in range(classes)]), []

    assert scores.accuracy.value == sum(a == b for a, b in pairs) / count
    assert scores.confusion().tolist() == [
        [pairs.count((a, b)) for b in range(classes)] for a in range(classes)
    ]
    for k in range(classes):
        said, was = [a == k for a, b in pairs if b == k], [b == k for a, b in pairs if a == k]
        precision, recall = (sum(hits) / len(hits) if hits else math.nan for hits in (said, was))
        f1 = 2 / (1 / precision + 1 / recall) if any(was) else 0 if said or was else math.nan
        defined += [f1] if said or was else []
        np.testing.assert_allclose(
            [scores.precision[k], scores.recall[k], scores.f1[k]], [precision, recall, f1]
        )
    assert scores.macro_f1 == pytest.approx(sum(defined) / len(defined))


def test_a_part_of_the_confusion_matrix_and_its_largest_mistakes():
    scores = Scores(np.array([0, 0, 1, 2, 2, 2, 2]), np.array([0, 1, 1, 0, 0, 0, 2]), ["a", "b", "c"])
    assert scores.weakest(2).tolist() == [0, 2]
    assert scores.confusion(np.array([0, 2])).tolist() == [[1, 0], [3, 1]]
    assert scores.commonest_mistakes() == [("c", "a", 3), ("a", "b", 1)]


@pytest.mark.parametrize(("hits", "count"), [(0, 1), (0, 50), (3, 7), (50, 50), (7_452, 10_000)])
def test_the_accuracy_interval_is_wilsons(hits, count):
    expected = stats.binomtest(hits, count).proportion_ci(0.95, "wilson")
    assert proportion(hits, count) == pytest.approx((hits / count, expected.low, expected.high), abs=1e-12)


@pytest.mark.parametrize(
    ("labels", "predicted", "words"),
    [
        ([0, 1, 2] * 10, [1] * 29 + [0], "collapsed: it calls 97% of the images b"),
        ([0] * 95 + [1] * 5, [0] * 100, "collapsed"),
        ([0, 1, 2] * 9, [0] * 9 + [1] * 9 + [2] * 9, "guessing"),
        ([0] * 95 + [1] * 5, [0] * 96 + [1] * 4, ""),
        ([1] * 10, [1] * 10, ""),
    ],
)
def test_a_collapse_is_told_from_a_skewed_class_that_is_learned(labels, predicted, words):
    failure = Scores(np.array(labels), np.array(predicted), "abc").failure()
    assert words in failure and bool(words) == bool(failure)
