"""Elementwise nonlinearities."""

import math

import tensorflow as tf

from cnn_raw.nn.layer import Layer
from cnn_raw.nn.noise import Seed


class ReLU(Layer):
    """y = max(x, 0), with gradient 0 at 0."""

    def __call__(self, x: tf.Tensor, *, training: bool, seed: Seed | None = None) -> tf.Tensor:
        return tf.nn.relu(x)


class LeakyReLU(Layer):
    """y = x where x > 0, else slope * x. Keras's default slope is 0.3."""

    def __init__(self, slope: float = 0.2) -> None:
        self.slope = slope

    def __call__(self, x: tf.Tensor, *, training: bool, seed: Seed | None = None) -> tf.Tensor:
        return tf.nn.leaky_relu(x, self.slope)


class SiLU(Layer):
    """y = x / (1 + exp(-x)). From Elfwing and others, 2017."""

    def __call__(self, x: tf.Tensor, *, training: bool, seed: Seed | None = None) -> tf.Tensor:
        return x * tf.sigmoid(x)


class GELU(Layer):
    """y = x * P(Z < x) for a unit normal Z: the exact form. From Hendrycks and Gimpel, 2016."""

    def __call__(self, x: tf.Tensor, *, training: bool, seed: Seed | None = None) -> tf.Tensor:
        return 0.5 * x * (1 + tf.math.erf(x * math.sqrt(0.5)))
