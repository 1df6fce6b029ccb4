"""Dropout's numbers come from a hash. They must look independent and uniform along every axis."""

import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

from cnn_raw import nn

SHAPE = (64, 16, 16, 16)


def uniform(seed, shape=SHAPE):
    return nn.random_bits(tf.zeros(shape), tf.cast(seed, tf.int64)).numpy() / 2**24


def assert_independent(a, b):
    """Pairs fill an 8 x 8 grid evenly."""
    counts = np.histogram2d(a.ravel(), b.ravel(), 8, [[0, 1], [0, 1]])[0]
    assert stats.chisquare(counts.ravel()).pvalue > 1e-4


@pytest.mark.parametrize("seed", [(0, 0), (1, 2), (2**31 - 2, 10**6)])
def test_the_numbers_are_uniform(seed):
    assert stats.kstest(uniform(seed).ravel(), "uniform").pvalue > 1e-4


@pytest.mark.parametrize("axis", range(4))
def test_neighbours_are_independent(axis):
    values = np.moveaxis(uniform((0, 0)), axis, 0)
    assert_independent(values[::2], values[1::2])


@pytest.mark.parametrize("other", [(0, 2), (1, 1), (1, 0)], ids=["next step", "next seed", "swapped"])
def test_nearby_seeds_are_independent(other):
    assert_independent(uniform((0, 1)), uniform(other))


def test_no_example_gets_another_ones_mask_in_a_later_step():
    rows = np.concatenate([uniform((0, step), (32, 8)) for step in range(50)])
    assert len(np.unique(rows, axis=0)) == len(rows)


def test_each_unit_and_each_example_is_dropped_at_the_rate():
    dropped = uniform((5, 7), (512, 512)) < 0.3
    for axis in (0, 1):
        z = (dropped.sum(axis) - 512 * 0.3) / np.sqrt(512 * 0.3 * 0.7)
        assert 1e-4 < stats.chi2.sf(np.square(z).sum(), 512) < 1 - 1e-4


def test_dropouts_in_one_network_are_independent():
    model = nn.Sequential(nn.Dropout(0.5), nn.Sequential(nn.Dropout(0.5), nn.Dropout(0.5)), nn.Dropout(0.5))
    kept = np.count_nonzero(model(tf.ones(SHAPE), training=True, seed=(0, 0)))
    assert stats.binomtest(int(kept), int(np.prod(SHAPE)), 0.5**4).pvalue > 1e-4


def test_eager_graph_and_xla_draw_the_same_numbers():
    x, seed = tf.zeros((3, 5, 2)), tf.constant([9, 4], tf.int64)
    any_batch = [tf.TensorSpec((None, 5, 2)), tf.TensorSpec([2], tf.int64)]
    for compiled in (tf.function(nn.random_bits, any_batch), tf.function(nn.random_bits, jit_compile=True)):
        np.testing.assert_array_equal(compiled(x, seed), nn.random_bits(x, seed))


def test_dropout_refuses_a_bad_rate_and_a_missing_seed():
    with pytest.raises(ValueError, match="rate"):
        nn.Dropout(1.0)
    with pytest.raises(ValueError, match="seed"):
        nn.Dropout(0.5)(tf.ones((2, 2)), training=True)
