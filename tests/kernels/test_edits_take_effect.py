"""Edits the source of each formula as a researcher would, and runs it through the fast kernels."""

import inspect
import sys
import textwrap

import numpy as np
import pytest
import tensorflow as tf

from cnn_raw import kernels, nn

EDITS = [
    (nn.Conv2D, (16,), "convolve(x, self.w,", "convolve(x, tf.tanh(9 * self.w),"),
    (nn.Dense, (16,), "matmul(x, self.w)", "matmul(x * x, self.w)"),
    (nn.BatchNorm, (), "tf.square(", "tf.abs("),
    (nn.Dropout, (0.5,), "(1 / (1 - self.rate))", "1"),
    (nn.MaxPool, (), "max_pool2d(x,", "max_pool2d(tf.abs(x),"),
    (nn.AvgPool, (), "avg_pool2d", "max_pool2d"),
    (nn.GlobalMaxPool, (), "reduce_max", "reduce_min"),
    (nn.GlobalAvgPool, (), "reduce_mean", "reduce_sum"),
    (nn.ReLU, (), "tf.nn.relu(x)", "x + tf.stop_gradient(tf.nn.relu(x) - x)"),  # the gradient alone
    (nn.LeakyReLU, (), "self.slope", "2 * self.slope"),
    (nn.SiLU, (), "sigmoid(x)", "sigmoid(2 * x)"),
    (nn.GELU, (), "math.sqrt(0.5)", "2"),
    (nn.PatchWhitening, (), "conv2d(x,", "conv2d(2 * x,"),
]


@pytest.mark.parametrize(("kind", "settings", "old", "new"), EDITS, ids=[edit[0].__name__ for edit in EDITS])
def test_an_edited_formula_is_the_one_that_runs(kind, settings, old, new, monkeypatch):
    x = tf.constant(np.random.default_rng(0).normal(size=(4, 6, 6, 16)), tf.float32)
    layer = kind(*settings)
    layer.build(x, np.random.default_rng(0))

    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(tf.sin(layer(x, training=True, seed=tf.constant([1, 2], tf.int64)) + 1))
        return tape.gradient(loss, x)

    before = gradient(x)
    source, edited = textwrap.dedent(inspect.getsource(kind.__call__)), {}
    assert old in source
    exec(source.replace(old, new), vars(sys.modules[kind.__module__]), edited)
    monkeypatch.setattr(kind, "__call__", edited["__call__"])
    after, fast = gradient(x), tf.function(kernels.accelerate(gradient), autograph=False)(x)
    assert "elementwise" in {line.how for line in kernels.explain(gradient, x, runs=0)}
    assert np.abs(fast - before).max() > 0.05 * np.abs(before).max()
    assert np.abs(fast - after).max() < 3e-4 * np.abs(after).max()
