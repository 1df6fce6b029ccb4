"""A new layer: squeeze-and-excitation (Hu, Shen and Sun, arXiv 1709.01507)."""

import tensorflow as tf

from cnn_raw import nn, preset


class SqueezeExcite(nn.Layer):
    """y[n,i,j,c] = x[n,i,j,c] * sigmoid(gate(x))[n,c], where the gate sees each channel's mean."""

    def __init__(self, reduction=4):
        self.reduction = reduction

    def build(self, x, rng):
        channels = x.shape[-1]
        narrow = nn.Dense(max(channels // self.reduction, 1))
        self.gate = nn.Sequential(nn.GlobalAvgPool(), narrow, nn.ReLU(), nn.Dense(channels))
        self.gate.build(x, rng)

    def __call__(self, x, *, training, seed=None):
        gains = tf.sigmoid(self.gate(x, training=training, seed=seed))  # [N, C]
        return x * gains[:, None, None, :]


def net(classes):
    layers = []
    for filters in (32, 64):
        layers += [nn.Conv2D(filters), nn.MaxPool(), nn.BatchNorm(), nn.ReLU(), SqueezeExcite()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Dense(classes))


RECIPE = preset("raw").replace(model=net)
