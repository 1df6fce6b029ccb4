"""Every layer against its Keras equivalent."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers as k
from layer_rows import SEED, TABLE, padded

from cnn_raw import nn
from cnn_raw.errors import UserError

# Keras lists a layer's variables in this order.
VARIABLES = ("w", "b", "gamma", "beta", "mean", "variance")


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
    trained = {id(v) for v in layer.trainable_variables}
    for ours, theirs in zip(variables, twin.weights, strict=True):
        assert (id(ours) in trained) == theirs.trainable
        value = rng.normal(size=ours.shape)  # starting zeros and ones would hide a missing term
        ours.assign(np.abs(value) if "variance" in ours.name else value)
        theirs.assign(np.reshape(ours, theirs.shape))

    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        y, twin_y = layer(x, training=training, seed=SEED), twin(x, training=training)
    upstream = tf.constant(rng.normal(size=y.shape), tf.float32)
    ours = [y, *tape.gradient(y, [x, *(v for v in variables if id(v) in trained)], upstream), *variables]
    theirs = [twin_y, *tape.gradient(twin_y, [x, *twin.trainable_weights], upstream), *twin.weights]
    assert y.shape == twin_y.shape
    for a, b in zip(ours, theirs, strict=True):
        assert_close(np.reshape(a, b.shape), b)  # Keras shapes a depthwise filter otherwise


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


@pytest.mark.parametrize(
    "row", ["relu", "leaky relu", "max pool", "max pool overlapping", "max pool padded", "global max pool"]
)
def test_ties_and_zeros_route_the_gradient_as_in_keras(row):
    layer, twin, shape = TABLE[row]
    assert_same_layer(layer(), twin(), np.random.default_rng(2).integers(-1, 2, shape), True)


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
    if kind == "conv" and size == 1:  # under oneDNN, Keras itself has the fault that the next test is about
        twin = keras.Sequential([k.MaxPool2D(1, stride), k.Conv2D(3, 1)])
    x = np.random.default_rng(4).normal(size=shape)
    if padding == "valid" and min(shape[1:3]) < size:
        with pytest.raises(UserError, match="too small"):
            layer.build(tf.constant(x), np.random.default_rng(0))
    else:
        assert_same_layer(layer, twin, x, True)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    sides=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    widths=st.tuples(st.integers(1, 2), st.integers(1, 2)),
    groups=st.integers(1, 3),
    size=st.integers(1, 4),
    steps=st.sampled_from([(1, 1), (2, 1), (3, 1), (1, 2), (1, 3)]),
    padding=st.sampled_from(["same", 0, 1, 2]),
)
def test_any_groups_dilation_and_padding_equal_keras_or_are_refused(
    sides, widths, groups, size, steps, padding
):
    (channels, filters), (stride, dilation) = (groups * width for width in widths), steps
    layer = nn.Conv2D(filters, size, stride=stride, padding=padding, dilation=dilation, groups=groups)
    twin = k.Conv2D(filters, size, stride, "same" if padding == "same" else "valid", None, dilation, groups)
    x = np.random.default_rng(4).normal(size=(2, *sides, channels))
    if padding != "same" and min(sides) + 2 * padding <= dilation * (size - 1):
        with pytest.raises(UserError, match="too small"):
            layer.build(tf.constant(x), np.random.default_rng(0))
    else:
        assert_same_layer(layer, twin if padding == "same" else padded(padding, twin), x, True)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Conv2D(4, groups=2), "3 channels and 4 filters into 2"),
        (lambda: nn.Conv2D(4, groups=3), "3 channels and 4 filters into 3"),
        (nn.GroupNorm, "3 channels into 32"),
        (lambda: nn.Conv2D(4, padding="full"), "padding must be"),
        (lambda: nn.Conv2D(4, padding=-1), "padding must be"),
        (lambda: nn.MaxPool(2, padding=2), "whole 2x2 windows"),
    ],
)
def test_settings_that_do_not_fit_are_refused(make, message):
    with pytest.raises(UserError, match=message):
        make().build(tf.ones((1, 5, 5, 3)), np.random.default_rng(0))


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


@pytest.mark.parametrize("padding", ["SAME", "VALID", 0])
@pytest.mark.parametrize("channels", [1, 3, 7, 16, 20])
def test_a_strided_1x1_filter_gets_the_right_gradient(channels, padding):
    """With AVX2 and under 8 channels, oneDNN's is off by more than its own size."""
    rng, layer = np.random.default_rng(0), nn.Conv2D(16, 1, stride=2, padding=padding)
    x, upstream = (rng.normal(size=s).astype(np.float32) for s in [(4, 12, 12, channels), (4, 6, 6, 16)])
    layer.build(tf.constant(x), rng)

    def gradient(x):
        with tf.GradientTape() as tape:
            y = layer(x, training=True)
        return tape.gradient(y, layer.w, tf.constant(upstream))[0, 0]

    for function in (gradient, tf.function(gradient)):
        assert_close(function(tf.constant(x)), np.einsum("nijc,nijo->co", x[:, ::2, ::2], upstream))
