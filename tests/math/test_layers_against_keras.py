"""One table drives every layer against its Keras equivalent."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers as k

from cnn_raw import nn
from cnn_raw.errors import UserError

IMAGES, ROWS = (4, 7, 6, 3), (5, 6)
SEED = tf.constant([3, 8], tf.int64)
# Keras lists a layer's variables in this order.
VARIABLES = ("w", "b", "gamma", "beta", "mean", "variance")


class Skip(keras.Sequential):
    def call(self, x, training=None):
        return x + super().call(x, training=training)


class SharedMask(k.Dropout):
    """Keras's dropout, made to drop the same units as ours: the two draw different random numbers."""

    def call(self, x, training=False):
        if not training:
            return super().call(x, training=False)
        gain = tf.reduce_max(super().call(tf.ones_like(x), training=True))
        return x * gain * tf.cast(nn.random_bits(x, SEED) >= int(self.rate * 2**24), x.dtype)


TABLE = {
    "conv": (lambda: nn.Conv2D(5), lambda: k.Conv2D(5, 3, padding="same"), IMAGES),
    "conv valid": (
        lambda: nn.Conv2D(5, padding="VALID", bias=False),
        lambda: k.Conv2D(5, 3, use_bias=False),
        IMAGES,
    ),
    "conv strided": (lambda: nn.Conv2D(2, 4, stride=2), lambda: k.Conv2D(2, 4, 2, padding="same"), IMAGES),
    "dense": (lambda: nn.Dense(4), lambda: k.Dense(4), ROWS),
    "dense without bias": (lambda: nn.Dense(4, bias=False), lambda: k.Dense(4, use_bias=False), ROWS),
    "flatten": (nn.Flatten, k.Flatten, IMAGES),
    "scale": (lambda: nn.Scale(0.3), lambda: k.Rescaling(0.3), IMAGES),
    "batch norm": (nn.BatchNorm, k.BatchNormalization, IMAGES),
    "batch norm of rows": (nn.BatchNorm, k.BatchNormalization, ROWS),
    "batch norm without gamma": (
        lambda: nn.BatchNorm(0.6, 1e-5, scale=False),
        lambda: k.BatchNormalization(momentum=0.6, epsilon=1e-5, scale=False),
        IMAGES,
    ),
    "dropout": (lambda: nn.Dropout(0.25), lambda: SharedMask(0.25), IMAGES),
    "relu": (nn.ReLU, k.ReLU, IMAGES),
    "leaky relu": (nn.LeakyReLU, lambda: k.LeakyReLU(0.2), IMAGES),
    "silu": (nn.SiLU, lambda: k.Activation("silu"), IMAGES),
    "gelu": (nn.GELU, lambda: k.Activation("gelu"), IMAGES),
    "max pool": (nn.MaxPool, k.MaxPool2D, IMAGES),
    "max pool overlapping": (
        lambda: nn.MaxPool(3, stride=2, padding="SAME"),
        lambda: k.MaxPool2D(3, 2, "same"),
        IMAGES,
    ),
    "average pool": (nn.AvgPool, lambda: k.AvgPool2D(2), IMAGES),
    "average pool padded": (
        lambda: nn.AvgPool(3, stride=2, padding="SAME"),
        lambda: k.AvgPool2D(3, 2, "same"),
        IMAGES,
    ),
    "global max pool": (nn.GlobalMaxPool, k.GlobalMaxPool2D, IMAGES),
    "global average pool": (nn.GlobalAvgPool, k.GlobalAvgPool2D, IMAGES),
    "whitening": (
        lambda: nn.PatchWhitening(stride=2),
        lambda: k.Conv2D(24, 2, 2, use_bias=False, trainable=False),
        IMAGES,
    ),
    "sequential": (
        lambda: nn.Sequential(nn.Conv2D(4), nn.ReLU(), nn.BatchNorm()),
        lambda: keras.Sequential([k.Conv2D(4, 3, padding="same"), k.ReLU(), k.BatchNormalization()]),
        IMAGES,
    ),
    "residual": (
        lambda: nn.Residual(nn.BatchNorm(), nn.Conv2D(3)),
        lambda: Skip([k.BatchNormalization(), k.Conv2D(3, 3, padding="same")]),
        IMAGES,
    ),
}


def assert_close(ours, theirs):
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    assert ours.shape == theirs.shape
    assert np.abs(ours - theirs).max() <= 1e-5 * np.abs(theirs).max()


def assert_same_layer(layer, twin, x, training):
    rng = np.random.default_rng(0)
    x = tf.constant(x, tf.float32)
    layer.build(x, rng)
    twin(x)
    parts = [layer, *(part for _, part in nn.named_layers(layer))]
    variables = [
        v for part in parts for name in VARIABLES if isinstance(v := getattr(part, name, None), tf.Variable)
    ]
    assert len(variables) == len(layer.variables)
    for ours, theirs in zip(variables, twin.weights, strict=True):
        assert ours.trainable == theirs.trainable
        value = rng.normal(size=ours.shape)  # starting zeros and ones would hide a missing term
        ours.assign(np.abs(value) if "variance" in ours.name else value)
        theirs.assign(ours)

    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        y, twin_y = layer(x, training=training, seed=SEED), twin(x, training=training)
    upstream = tf.constant(rng.normal(size=y.shape), tf.float32)
    ours = [y, *tape.gradient(y, [x, *(v for v in variables if v.trainable)], upstream), *variables]
    theirs = [twin_y, *tape.gradient(twin_y, [x, *twin.trainable_weights], upstream), *twin.weights]
    for a, b in zip(ours, theirs, strict=True):
        assert_close(a, b)


@pytest.mark.parametrize("training", [True, False], ids=["training", "inference"])
@pytest.mark.parametrize("row", TABLE)
def test_outputs_gradients_and_state_equal_keras(row, training):
    layer, twin, shape = TABLE[row]
    assert_same_layer(layer(), twin(), np.random.default_rng(1).normal(0.5, 2, shape), training)


def test_every_layer_is_in_the_table():
    def family(parent):
        return {parent}.union(*map(family, parent.__subclasses__()))

    layers = {c for c in family(nn.Layer) if c.__module__.startswith("cnn_raw.nn")}
    with_a_formula = {c for c in layers if c.__call__ is not nn.Layer.__call__}
    assert with_a_formula == {type(layer()) for layer, _, _ in TABLE.values()}
    assert all(c.__name__ in nn.__all__ and inspect.getdoc(c) for c in with_a_formula)


@pytest.mark.parametrize("row", ["relu", "leaky relu", "max pool", "max pool overlapping", "global max pool"])
def test_ties_and_zeros_route_the_gradient_as_in_keras(row):
    layer, twin, shape = TABLE[row]
    assert_same_layer(layer(), twin(), np.random.default_rng(2).integers(-1, 2, shape), True)


@pytest.mark.parametrize("row", TABLE)
def test_a_layer_builds_in_the_dtype_of_its_sample(row):
    make, _, shape = TABLE[row]
    layer, x = make(), tf.constant(np.random.default_rng(3).normal(size=shape), tf.float64)
    layer.build(x, np.random.default_rng(0))
    assert {v.dtype for v in (*layer.variables, layer(x, training=True, seed=SEED))} == {tf.float64}


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 9), st.integers(1, 4)),
    size=st.integers(1, 5),
    stride=st.integers(1, 3),
    padding=st.sampled_from(["same", "valid"]),
    kind=st.sampled_from(["conv", "max", "average"]),
)
def test_any_window_on_any_image_equals_keras_or_is_refused(shape, size, stride, padding, kind):
    window = {"stride": stride, "padding": padding}
    layer, twin = {
        "conv": (nn.Conv2D(3, size, **window), k.Conv2D(3, size, stride, padding)),
        "max": (nn.MaxPool(size, **window), k.MaxPool2D(size, stride, padding)),
        "average": (nn.AvgPool(size, **window), k.AvgPool2D(size, stride, padding)),
    }[kind]
    x = np.random.default_rng(4).normal(size=shape)
    if padding == "valid" and min(shape[1:3]) < size:
        with pytest.raises(UserError, match="too small"):
            layer.build(tf.constant(x), np.random.default_rng(0))
    else:
        assert_same_layer(layer, twin, x, True)


def test_batch_norm_keeps_its_precision_far_from_zero():
    x = (1e4 + np.random.default_rng(5).normal(0, 0.1, (64, 4, 4, 2))).astype(np.float32)
    layer = nn.BatchNorm(momentum=0)
    layer.build(tf.constant(x), np.random.default_rng(0))
    layer(tf.constant(x), training=True)
    np.testing.assert_allclose(layer.variance, x.astype(np.float64).var((0, 1, 2)), rtol=0.02)


def test_batch_norm_of_one_example_stays_finite():
    layer, x = nn.BatchNorm(), tf.constant([[3.0, -2.0]])
    layer.build(x, np.random.default_rng(0))
    np.testing.assert_array_equal(layer(x, training=True), [[0, 0]])
    np.testing.assert_allclose(layer.variance, [0.99, 0.99])


def test_whitened_patches_are_uncorrelated_with_unit_variance():
    x = tf.constant(np.random.default_rng(6).normal(size=(20, 9, 8, 3)).cumsum(1).cumsum(3))
    layer = nn.PatchWhitening(epsilon=1e-12)
    layer.build(x, np.random.default_rng(0))
    plus, minus = np.split(layer(x, training=False).numpy().reshape(-1, 24), 2, axis=1)
    np.testing.assert_allclose(plus.T @ plus / len(plus), np.eye(12), atol=1e-8)
    np.testing.assert_allclose(minus, -plus)


def test_whitening_grey_images_stored_as_colour_stays_finite():
    x = tf.constant(np.random.default_rng(7).normal(size=(8, 6, 6, 1)).repeat(3, -1), tf.float32)
    layer = nn.PatchWhitening()
    layer.build(x, np.random.default_rng(0))
    assert np.abs(layer.w).max() <= 5e-4**-0.5
