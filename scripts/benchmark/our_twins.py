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


def twin(network: Network) -> Recipe:
    def options(size, stride):  # under a stride, "SAME" is not PyTorch's padding
        return {"stride": stride, "padding": size // 2 if stride > 1 else "SAME", "bias": network.conv_bias}

    words = {
        "conv": lambda filters, size=3, stride=1: nn.Conv2D(filters, size, **options(size, stride)),
        "depthwise": lambda _, size, stride=1: nn.DepthwiseConv2D(size, **options(size, stride)),
        "patches": lambda filters, size: nn.Conv2D(filters, size, stride=size, padding="VALID"),
        "dense": nn.Dense, "gain": lambda _: nn.LayerScale(1.0), "own_gain": lambda _: Gain(),
        "norm": nn.BatchNorm, "layer_norm": lambda _: nn.LayerNorm(),
        "group_norm": lambda _, groups: nn.GroupNorm(groups),
        "relu": nn.ReLU, "relu6": ReLU6, "gelu": nn.GELU,
        "pool": nn.MaxPool, "overlapping_pool": lambda: nn.MaxPool(3, stride=2, padding=1),
        "average": nn.GlobalAvgPool, "subsample": Subsample,
        "residual": lambda branch, shortcut: nn.Residual(*branch, shortcut=nn.Sequential(*shortcut)),
    }  # fmt: skip
    return Recipe(lambda classes: nn.Sequential(*network.build(words)), batch_size=network.batch_size)


globals().update({name: twin(network) for name, network in (TODAYS | OTHERS).items()})
