"""The networks other than the tutorials, as a user's recipes: `--recipe our_twins.py:residual`."""

import tensorflow as tf
from networks import OTHERS, TODAYS, Network

from cnn_raw import Recipe, nn
from cnn_raw.recipes.resnet20 import Subsample


class Gain(nn.Layer):
    def build(self, x, rng):
        self.gain = tf.Variable(tf.ones(x.shape[-1], x.dtype), name="gain")

    def __call__(self, x, *, training, seed=None):
        return x * self.gain


class ReLU6(nn.Layer):
    def __call__(self, x, *, training, seed=None):
        return tf.nn.relu6(x)


class OwnBatchNorm(nn.BatchNorm):
    """These three are spelled as a user would, from TensorFlow's own helpers."""

    def __call__(self, x, *, training, seed=None):
        mean, variance = tf.nn.moments(x, [0, 1, 2]) if training else (self.mean, self.variance)
        if training:
            self.mean.assign_sub(0.01 * (self.mean - mean))
            self.variance.assign_sub(0.01 * (self.variance - variance))
        return tf.nn.batch_normalization(x, mean, variance, self.beta, self.gamma, self.epsilon)


class OwnLayerNorm(nn.LayerNorm):
    def __call__(self, x, *, training, seed=None):
        return tf.nn.batch_normalization(
            x, *tf.nn.moments(x, [3], keepdims=True), self.beta, self.gamma, 1e-5
        )


class OwnGroupNorm(nn.GroupNorm):
    def __call__(self, x, *, training, seed=None):
        groups = tf.reshape(x, [-1, *x.shape[1:3], self.groups, x.shape[3] // self.groups])
        mean, variance = tf.nn.moments(groups, [1, 2, 4], keepdims=True)
        return tf.reshape((groups - mean) / tf.sqrt(variance + 1e-5), tf.shape(x)) * self.gamma + self.beta


def twin(network: Network) -> Recipe:
    batch_norm, layer_norm, group_norm = (
        (OwnBatchNorm, OwnLayerNorm, OwnGroupNorm)
        if network.own_norms
        else (nn.BatchNorm, nn.LayerNorm, nn.GroupNorm)
    )

    def options(size, stride):  # under a stride, "SAME" is not PyTorch's padding
        return {"stride": stride, "padding": size // 2 if stride > 1 else "SAME", "bias": network.conv_bias}

    words = {
        "conv": lambda filters, size=3, stride=1: nn.Conv2D(filters, size, **options(size, stride)),
        "depthwise": lambda _, size, stride=1: nn.DepthwiseConv2D(size, **options(size, stride)),
        "patches": lambda filters, size: nn.Conv2D(filters, size, stride=size, padding="VALID"),
        "dense": nn.Dense, "gain": lambda _: nn.LayerScale(1.0), "own_gain": lambda _: Gain(),
        "norm": batch_norm, "layer_norm": lambda _: layer_norm(),
        "group_norm": lambda _, groups: group_norm(groups),
        "relu": nn.ReLU, "relu6": ReLU6, "gelu": nn.GELU,
        "pool": nn.MaxPool, "overlapping_pool": lambda: nn.MaxPool(3, stride=2, padding=1),
        "average": nn.GlobalAvgPool, "subsample": Subsample,
        "residual": lambda branch, shortcut: nn.Residual(*branch, shortcut=nn.Sequential(*shortcut)),
    }  # fmt: skip
    return Recipe(lambda classes: nn.Sequential(*network.build(words)), batch_size=network.batch_size)


globals().update({name: twin(network) for name, network in (TODAYS | OTHERS).items()})
