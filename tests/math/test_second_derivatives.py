"""First and second derivatives against finite differences, in float64."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from layer_rows import SEED, TABLE

from cnn_raw import kernels, nn

STEP = 1e-6


def assert_right_to_second_order(function, variables, rng):
    """Along a random direction, the slope of a curved loss of `function`, and that of its whole gradient."""
    start, direction = [v.numpy() for v in variables], [rng.normal(size=v.shape) for v in variables]
    offsets = rng.normal(size=function().shape)

    def at(distance):
        for v, value, d in zip(variables, start, direction, strict=True):
            v.assign(value + distance * d)
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(function() + offsets))
        return [loss, *tape.gradient(loss, variables)]

    differences = [(ahead - behind) / (2 * STEP) for ahead, behind in zip(at(STEP), at(-STEP), strict=True)]
    with tf.GradientTape() as tape:
        slope = sum(tf.reduce_sum(g * d) for g, d in zip(at(0)[1:], direction, strict=True))
    for derivative, difference in zip([slope, *tape.gradient(slope, variables)], differences, strict=True):
        np.testing.assert_allclose(
            derivative, difference, rtol=0, atol=1e-6 * max(np.abs(difference).max(), 1)
        )


@pytest.mark.parametrize("training", [True, False], ids=["training", "inference"])
@pytest.mark.parametrize("row", TABLE)
def test_a_layer(row, training):
    (make, _, shape), rng = TABLE[row], np.random.default_rng(0)
    layer, x = make(), tf.Variable(rng.normal(0.5, 2, shape))
    layer.build(tf.identity(x), rng)
    assert {v.dtype for v in (*layer.variables, layer(x, training=training, seed=SEED))} == {tf.float64}
    for w in layer.trainable_variables:
        w.assign_add(rng.normal(0, 0.3, w.shape))
    variables = [x, *layer.trainable_variables]
    assert_right_to_second_order(lambda: layer(tf.identity(x), training=training, seed=SEED), variables, rng)


@pytest.mark.parametrize(
    "loss",
    [
        nn.cross_entropy,
        lambda logits, targets: nn.cross_entropy(logits, nn.smooth_labels(targets, 0.2)),
        lambda *weights: nn.l2_penalty(weights) / 100,
    ],
    ids=["cross-entropy", "smoothed", "l2"],
)
def test_a_loss(loss):
    rng = np.random.default_rng(0)
    logits, targets = tf.Variable(rng.normal(0, 3, (5, 4))), tf.Variable(rng.dirichlet(np.ones(4), 5))
    assert_right_to_second_order(lambda: loss(logits, targets), [logits, targets], rng)


def layer_of(*arguments, **options):
    return functools.partial(nn.MaxPool(*arguments, **options), training=True)


@pytest.mark.parametrize(
    ("pool", "side", "wrap"),
    [
        (layer_of(3, stride=1, padding="SAME"), 6, None),
        (layer_of(7, stride=1, padding="SAME"), 6, kernels.accelerate),
        (layer_of(2, padding="SAME"), 1, None),
        (layer_of(1), 6, None),
        (layer_of(3, stride=2, padding="SAME"), 7, kernels.accelerate),
        (lambda x: tf.nn.max_pool2d(x, 3, 1, "SAME"), 6, kernels.accelerate),
    ],
)
def test_a_max_pool_in_a_graph(pool, side, wrap):
    def second(x):
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                loss = tf.reduce_sum(tf.square(pool(x)))
            penalty = tf.reduce_sum(tf.square(inner.gradient(loss, x)))
        return outer.gradient(penalty, x)

    x = tf.random.stateless_normal((2, side, side, 8), [1, 2])
    assert np.any(expected := second(x))
    np.testing.assert_allclose(
        tf.function(wrap(second) if wrap else second, autograph=False)(x), expected, rtol=1e-5
    )
