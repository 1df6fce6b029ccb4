"""Keras twins of the networks, and the process that times them."""

import functools
import time

import keras
import numpy as np
from keras import layers
from networks import CLASSES, NETWORKS, Network
from timing import calls_a_second, fastest_batch_size, images_a_second, serve


class Gain(layers.Layer):
    def build(self, shape):
        self.gain = self.add_weight((shape[-1],), "ones")

    def call(self, x):
        return x * self.gain


def through(stack: list, x):
    return functools.reduce(lambda x, layer: layer(x), stack, x)


def subsample(x):
    return keras.ops.pad(x[:, ::2, ::2], [[0, 0], [0, 0], [0, 0], [0, x.shape[-1]]])


def twin(network: Network) -> keras.Model:
    """The compiled model. It takes normalized images and gives logits."""
    options = {"padding": network.padding, "use_bias": network.conv_bias}
    stack = network.build({
        "conv": lambda filters, size=3, stride=1: layers.Conv2D(filters, size, stride, **options),
        "depthwise": lambda _, size, stride=1: layers.DepthwiseConv2D(size, stride, **options),
        "patches": lambda filters, size: layers.Conv2D(filters, size, size),
        "dense": layers.Dense, "gain": lambda _: Gain(), "own_gain": lambda _: Gain(), "drop": layers.Dropout,
        "norm": layers.BatchNormalization, "layer_norm": lambda _: layers.LayerNormalization(),
        "group_norm": lambda _, groups: layers.GroupNormalization(groups),
        "relu": layers.ReLU, "relu6": lambda: layers.ReLU(6), "leaky": lambda: layers.LeakyReLU(0.2),
        "gelu": lambda: layers.Activation("gelu"),
        "pool": layers.MaxPool2D, "padded_pool": lambda: layers.MaxPool2D(padding="same"),
        "overlapping_pool": lambda: layers.MaxPool2D(3, 2, "same"),
        "average": layers.GlobalAvgPool2D, "flatten": layers.Flatten, "subsample": lambda: subsample,
        "residual": lambda branch, shortcut: lambda x: through(branch, x) + through(shortcut, x),
    })  # fmt: skip
    for layer in stack[:-1]:
        if network.l2 and isinstance(layer, layers.Conv2D | layers.Dense):
            layer.kernel_regularizer = keras.regularizers.L2(network.l2)
    images = keras.Input(network.shape)
    model = keras.Model(images, through(stack, images))
    rate = network.learning_rate
    if network.rate_decay:
        rate = keras.optimizers.schedules.InverseTimeDecay(rate, 1, network.rate_decay)
    model.compile(
        keras.optimizers.Adam(rate, epsilon=network.epsilon),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    return model


@functools.lru_cache(1)
def prepare(name: str, count: int):
    rng, network = np.random.default_rng(0), NETWORKS[name]
    return twin(network), rng.random((count, *network.shape), np.float32), rng.integers(CLASSES, size=count)


class Stopwatch(keras.callbacks.Callback):
    """Leaves out the first two batches, and with them tracing and the set-up of `fit`."""

    def on_train_batch_begin(self, batch, logs=None):
        if batch == 2:
            self.start = time.perf_counter()

    def on_epoch_end(self, epoch, logs=None):
        self.seconds = time.perf_counter() - self.start


def train(name: str, batches: int) -> float:
    size, watch = NETWORKS[name].batch_size, Stopwatch()
    model, x, y = prepare(name, (batches + 2) * size)
    model.fit(x, y, size, verbose=0, callbacks=[watch])
    return batches * size / watch.seconds


@functools.lru_cache(1)
def predictor(name: str, count: int):
    model, x, _ = prepare(name, count)

    def predict(count, size):  # quicker than `model.predict`, which builds a tf.data pipeline each time
        for start in range(0, count, size):
            model.predict_on_batch(x[start : min(start + size, count)])

    return functools.partial(predict, count, fastest_batch_size(predict, count))


def infer(name: str, count: int) -> float:
    return images_a_second(predictor(name, count), count)


def infer_one(name: str) -> float:
    model, x, _ = prepare(name, 1)
    return calls_a_second(lambda: model.predict_on_batch(x))


def whole_job(path: str, epochs: int) -> float:
    """`raw` with validation; returns the best epoch's test accuracy. Pixels stay bytes until used."""
    data = dict(np.load(path))
    keras.utils.set_random_seed(0)
    network = twin(NETWORKS["raw"]._replace(shape=data["x_train"].shape[1:]))
    model = keras.Sequential([layers.Rescaling(1 / 255), network])
    model.compile("adam", network.loss, metrics=["accuracy"])
    best = keras.callbacks.EarlyStopping("val_accuracy", patience=epochs, restore_best_weights=True)
    model.fit(data["x_train"], data["y_train"], 128, epochs, 0, [best], validation_split=0.2)
    return model.evaluate(data["x_test"], data["y_test"], 128, verbose=0)[1]


if __name__ == "__main__":
    serve(train, infer, infer_one, whole_job)
