"""The five tutorial recipes against the Keras twins that the benchmark times, and ResNet-20 against one."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from cnn_raw import nn, preset
from cnn_raw.engine.build import build_model, make_schedule
from cnn_raw.engine.step import Learner, train_step
from cnn_raw.recipes.resnet20 import RESNET20

PARAMETERS = {"raw": 357_098, "leaky": 2_196_330, "augmented": 776_394, "vgg": 667_818, "all_conv": 190_445}
KERAS_ORDER = ("w", "b", "gamma", "beta", "mean", "variance")


@pytest.fixture
def twins(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts" / "benchmark")
    import keras_peer

    # In float32, rounding now and then tips a ReLU in one of the two, which changes every earlier gradient.
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    yield lambda name: (keras_peer.NETWORKS[name], keras_peer.twin(keras_peer.NETWORKS[name]))
    keras.config.set_floatx("float32")
    keras.config.set_dtype_policy("float32")


def variables(model):
    found = (getattr(layer, name, None) for layer in model.layers for name in KERAS_ORDER)
    return [v for v in found if isinstance(v, tf.Variable)]


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_recipe_follows_its_keras_twin_for_three_steps(name, twins):
    recipe, (network, twin), rng = preset(name), twins(name), np.random.default_rng(0)
    images = tf.constant(rng.random((3, 6, *network.shape)))
    model = build_model(recipe, images[0], 10)
    assert sum(v.shape.num_elements() for v in model.variables) == twin.count_params() == PARAMETERS[name]
    assert recipe.batch_size == network.batch_size

    dropouts = [layer for layer in model.layers if isinstance(layer, nn.Dropout)]
    twin_dropouts = [layer for layer in twin.layers if isinstance(layer, keras.layers.Dropout)]
    assert [layer.rate for layer in dropouts] == [layer.rate for layer in twin_dropouts]
    for layer in dropouts + twin_dropouts:
        layer.rate = 0  # the two draw different masks

    learner, schedule, labels = Learner(recipe, model), make_schedule(recipe), np.arange(6)
    for step, x in enumerate(images):
        # Adam turns a gradient of pure rounding, as of a bias before batch norm, into a whole step in either
        # direction. So each step starts from the same weights, while each optimizer keeps its own state.
        before = [v.numpy() for v in variables(model)]
        twin.set_weights(before)
        np.testing.assert_allclose(ours := model(x, training=False), twin(x), atol=1e-5 * np.abs(ours).max())

        rate = recipe.learning_rate * schedule(step, 3)
        loss, _ = train_step(learner, x, np.eye(10)[labels], rate, tf.constant([0, step], tf.int64))
        with tf.GradientTape() as tape:
            twin_loss = twin.compute_loss(y=labels, y_pred=twin(x, training=True))
        twin.optimizer.apply(tape.gradient(twin_loss, twin.trainable_weights), twin.trainable_weights)

        assert loss.numpy() == pytest.approx(twin_loss.numpy(), rel=1e-5)
        moves = [
            [v.numpy() - old for v, old in zip(after, before, strict=True)]
            for after in (variables(model), twin.weights)
        ]
        errors = np.concatenate([np.abs(a - b).ravel() for a, b in zip(*moves, strict=True)])
        assert np.mean(errors < 1e-2 * rate) > 0.99
        for a, b in zip(variables(model), twin.weights, strict=True):
            if not a.trainable:
                np.testing.assert_allclose(a, b, atol=1e-5 * np.abs(b).max())
    assert recipe.learning_rate * schedule(10**6, 10**7) == pytest.approx(
        network.learning_rate / (1 + 1e6 * network.rate_decay)
    )


def test_resnet20_is_the_papers_network():
    def conv(x, filters, stride=1):
        layer = keras.layers.Conv2D(
            filters, 3, stride, use_bias=False, kernel_initializer=lambda *_, **__: next(ws)
        )
        x = layer(keras.layers.ZeroPadding2D()(x))
        return keras.layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(x, training=True)

    def twin(images):
        """Keras's layers on our filters, which are taken in the order of use."""
        x = tf.nn.relu(conv(images, 16))
        for filters in [16] * 3 + [32] * 3 + [64] * 3:
            stride = filters // x.shape[-1]
            y = conv(tf.nn.relu(conv(x, filters, stride)), filters)
            x = tf.nn.relu(y + x[:, ::stride, ::stride] @ np.eye(x.shape[-1], filters))
        return tf.reduce_mean(x, (1, 2)) @ model.layers[-1].w

    images = tf.constant(np.random.default_rng(0).normal(size=(3, 14, 11, 3)), tf.float32)
    model = build_model(RESNET20, images, 10)
    assert sum(w.shape.num_elements() for w in model.trainable_variables) == 269_722
    ws = (layer.w for _, layer in nn.named_layers(model) if isinstance(layer, nn.Conv2D))
    np.testing.assert_allclose(model(images, training=True), twin(images), atol=1e-5)


def test_the_fast_recipes_keep_their_large_rate_for_batch_norm_alone():
    norm = nn.BatchNorm(scale=False)
    norm.build(tf.ones([2, 3]), None)
    weights, optimizer = [norm.beta, tf.Variable(tf.zeros(3), name="beta")], preset("fast_small").optimizer()
    optimizer.build(weights)
    optimizer.apply([tf.ones(3)] * 2, weights, 1.0)
    np.testing.assert_allclose([w[0] for w in weights], [-60 * 1.85, -0.05], rtol=1e-4)
