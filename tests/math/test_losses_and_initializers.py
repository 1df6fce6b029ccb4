"""Losses against Keras's values, and initializers against Keras's distributions."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

from cnn_raw import nn


@pytest.mark.parametrize("scale", [1, 1e4])
@pytest.mark.parametrize("smoothing", [0, 0.15])
def test_cross_entropy_and_its_gradient_equal_keras(scale, smoothing):
    rng = np.random.default_rng(0)
    logits, targets = (
        tf.constant(scale * rng.normal(size=(9, 4)), tf.float32),
        tf.one_hot(np.arange(9) % 4, 4),
    )
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(logits)
        ours = nn.cross_entropy(logits, nn.smooth_labels(targets, smoothing))
        theirs = keras.losses.categorical_crossentropy(targets, logits, True, smoothing)
    assert np.isfinite(ours).all()
    np.testing.assert_allclose(ours, theirs, atol=1e-5 * np.max(theirs))
    np.testing.assert_allclose(tape.gradient(ours, logits), tape.gradient(theirs, logits), atol=1e-5)


def test_l2_penalty_equals_keras():
    weights = [tf.constant([[1.0, -2.0]]), tf.constant([3.0])]
    assert nn.l2_penalty(weights) == sum(map(keras.regularizers.L2(1.0), weights)) == 14


@pytest.mark.parametrize("shape", [(3, 3, 32, 100), (400, 70)])
@pytest.mark.parametrize(
    ("initializer", "twin"),
    [
        (nn.glorot_uniform, keras.initializers.GlorotUniform(seed=1)),
        (nn.he_normal, keras.initializers.HeNormal(seed=1)),
        (nn.truncated_normal(0.08), keras.initializers.TruncatedNormal(stddev=0.08, seed=1)),
    ],
)
def test_initializers_draw_from_the_same_distribution_as_keras(initializer, twin, shape):
    ours, theirs = initializer(shape, np.random.default_rng(0)), twin(shape).numpy()
    assert ours.shape == shape
    assert stats.ks_2samp(ours.ravel(), theirs.ravel()).pvalue > 1e-3
    assert np.abs(ours).max() == pytest.approx(np.abs(theirs).max(), rel=0.005)


@pytest.mark.parametrize("size", [1, 3, 5])
@pytest.mark.parametrize("filters", [2, 3, 7])
def test_identity_filters_copy_their_input_and_the_rest_are_random(filters, size):
    rng = np.random.default_rng(0)
    layer, x = nn.Conv2D(filters, size, init=nn.identity), tf.constant(rng.normal(size=(2, 6, 5, 3)))
    layer.build(x, rng)
    np.testing.assert_allclose(layer(x, training=False)[..., :3], x[..., :filters])
    rest = np.abs(layer.w[..., 3:])
    assert ((rest > 0) & (rest <= (3 * size**2) ** -0.5)).all()
