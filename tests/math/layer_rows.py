"""The table of layers: for each row our layer, its Keras equivalent, and the shape of an input.

A new layer needs only a row here to be tested against Keras, to second order, in half precision, under the
fast kernels, on replicas, through a checkpoint and in every export.
"""

import keras
import numpy as np
import tensorflow as tf
from keras import layers as k

from cnn_raw import nn

IMAGES, WIDE, ROWS = (4, 7, 6, 3), (4, 7, 6, 6), (5, 6)
SEED = tf.constant([3, 8], tf.int64)


class Skip(k.Layer):
    def __init__(self, *branch, shortcut=None):
        super().__init__()
        self.branch, self.shortcut = keras.Sequential(branch), shortcut or k.Identity()

    def build(self, shape):
        self.branch.build(shape)
        self.shortcut.build(shape)

    def call(self, x, training=None):
        return self.branch(x, training=training) + self.shortcut(x)


class Gain(k.Layer):
    def build(self, shape):
        self.gamma = self.add_weight(shape[-1:])

    def call(self, x):
        return keras.ops.einsum("nijc,c->nijc", x, self.gamma)


class Tapped(k.Conv2D):
    """A dilated filter as a larger one with holes. Keras refuses a dilation together with a stride."""

    def convolution_op(self, x, w):
        holes = np.eye(5, dtype="f4")[::2]
        return super().convolution_op(x, tf.einsum("uvco,ui,vj->ijco", w, holes, holes))


def padded(pixels, layer, fill=0.0):
    edges = [[0, 0], [pixels] * 2, [pixels] * 2, [0, 0]]
    return keras.Sequential([k.Lambda(lambda x: tf.pad(x, edges, constant_values=fill)), layer])


class SharedMask(k.Dropout):
    """Keras's dropout, made to drop the same units as ours: the two draw different random numbers."""

    def call(self, x, training=False):
        if not training:
            return super().call(x, training=False)
        gain = tf.reduce_max(super().call(tf.ones([64, *x.shape[1:]]), training=True))
        drawn = tf.zeros([len(x), *(self.noise_shape or x.shape)[1:]])
        return x * gain * tf.cast(nn.random_bits(drawn, SEED) >= int(self.rate * 2**24), x.dtype)


TABLE = {
    "conv": (lambda: nn.Conv2D(5), lambda: k.Conv2D(5, 3, padding="same"), IMAGES),
    "conv valid": (
        lambda: nn.Conv2D(5, padding="VALID", bias=False),
        lambda: k.Conv2D(5, 3, use_bias=False),
        IMAGES,
    ),
    "conv strided": (lambda: nn.Conv2D(2, 4, stride=2), lambda: k.Conv2D(2, 4, 2, padding="same"), IMAGES),
    "conv padded": (lambda: nn.Conv2D(5, stride=2, padding=1), lambda: padded(1, k.Conv2D(5, 3, 2)), IMAGES),
    "conv grouped": (lambda: nn.Conv2D(4, groups=2), lambda: k.Conv2D(4, 3, padding="same", groups=2), WIDE),
    "conv dilated": (
        lambda: nn.Conv2D(5, dilation=2),
        lambda: k.Conv2D(5, 3, padding="same", dilation_rate=2),
        IMAGES,
    ),
    "conv dilated and strided": (
        lambda: nn.Conv2D(5, stride=2, padding=2, dilation=2),
        lambda: padded(2, Tapped(5, 3, 2)),
        IMAGES,
    ),
    "depthwise": (lambda: nn.DepthwiseConv2D(5), lambda: k.DepthwiseConv2D(5, padding="same"), IMAGES),
    "depthwise multiplied": (
        lambda: nn.DepthwiseConv2D(multiplier=2, stride=2, padding=1, bias=False),
        lambda: padded(1, k.DepthwiseConv2D(3, 2, depth_multiplier=2, use_bias=False)),
        IMAGES,
    ),
    "dense": (lambda: nn.Dense(4), lambda: k.Dense(4), ROWS),
    "dense without bias": (lambda: nn.Dense(4, bias=False), lambda: k.Dense(4, use_bias=False), ROWS),
    "flatten": (nn.Flatten, k.Flatten, IMAGES),
    "scale": (lambda: nn.Scale(0.3), lambda: k.Rescaling(0.3), IMAGES),
    "layer scale": (nn.LayerScale, Gain, IMAGES),
    "batch norm": (nn.BatchNorm, k.BatchNormalization, IMAGES),
    "batch norm of rows": (nn.BatchNorm, k.BatchNormalization, ROWS),
    "batch norm without gamma": (
        lambda: nn.BatchNorm(0.6, 1e-5, scale=False),
        lambda: k.BatchNormalization(momentum=0.6, epsilon=1e-5, scale=False),
        IMAGES,
    ),
    "layer norm": (nn.LayerNorm, lambda: k.LayerNormalization(epsilon=1e-5), WIDE),
    "layer norm of rows": (lambda: nn.LayerNorm(0.1), lambda: k.LayerNormalization(epsilon=0.1), ROWS),
    "group norm": (lambda: nn.GroupNorm(2), lambda: k.GroupNormalization(2, epsilon=1e-5), WIDE),
    "group norm of rows": (lambda: nn.GroupNorm(2, 0.1), lambda: k.GroupNormalization(2, epsilon=0.1), ROWS),
    "stochastic depth": (lambda: nn.StochasticDepth(0.5), lambda: SharedMask(0.5, (None, 1, 1, 1)), IMAGES),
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
    "max pool padded": (
        lambda: nn.MaxPool(3, stride=2, padding=1),
        lambda: padded(1, k.MaxPool2D(3, 2), fill=-1e9),
        IMAGES,
    ),
    "average pool": (nn.AvgPool, lambda: k.AvgPool2D(2), IMAGES),
    "average pool overlapping": (
        lambda: nn.AvgPool(3, stride=2, padding="SAME"),
        lambda: k.AvgPool2D(3, 2, "same"),
        IMAGES,
    ),
    "average pool padded": (
        lambda: nn.AvgPool(3, stride=1, padding=1),
        lambda: k.AvgPool2D(3, 1, "same"),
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
    "frozen": (
        lambda: nn.Frozen(nn.Conv2D(4), nn.BatchNorm()),
        lambda: keras.Sequential(
            [k.Conv2D(4, 3, padding="same", trainable=False), k.BatchNormalization(trainable=False)]
        ),
        IMAGES,
    ),
    "residual": (
        lambda: nn.Residual(nn.BatchNorm(), nn.Conv2D(3)),
        lambda: Skip(k.BatchNormalization(), k.Conv2D(3, 3, padding="same")),
        IMAGES,
    ),
    "residual with a shortcut": (
        lambda: nn.Residual(nn.Conv2D(5, stride=2), nn.ReLU(), shortcut=nn.Conv2D(5, 1, stride=2)),
        lambda: Skip(
            k.Conv2D(5, 3, 2, padding="same"),
            k.ReLU(),
            shortcut=keras.Sequential([k.MaxPool2D(1, 2), k.Conv2D(5, 1)]),  # oneDNN errs on a strided 1x1
        ),
        IMAGES,
    ),
}
