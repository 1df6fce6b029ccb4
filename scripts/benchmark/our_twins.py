"""The networks that no preset holds, as a user's recipes: `--recipe our_twins.py:residual`."""

import tensorflow as tf
from networks import OTHERS, Network

from cnn_raw import Recipe, nn


class Gain(nn.Layer):
    def build(self, x, rng):
        self.gain = tf.Variable(tf.ones(x.shape[-1], x.dtype), name="gain")

    def __call__(self, x, *, training, seed=None):
        return x * self.gain


def conv(filters, size=3, stride=1):
    return nn.Conv2D(filters, size, stride=stride)


WORDS = {
    "conv": conv, "dense": nn.Dense, "norm": nn.BatchNorm, "relu": nn.ReLU, "pool": nn.MaxPool,
    "average": nn.GlobalAvgPool, "gain": Gain,
    "residual": lambda n: nn.Residual(conv(n), nn.BatchNorm(), nn.ReLU(), conv(n), nn.BatchNorm()),
}  # fmt: skip


def twin(network: Network) -> Recipe:
    return Recipe(lambda classes: nn.Sequential(*network.build(WORDS)), batch_size=network.batch_size)


globals().update({name: twin(network) for name, network in OTHERS.items()})
