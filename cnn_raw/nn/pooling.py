"""Pooling, over windows and over the whole image."""

import numpy as np
import tensorflow as tf

from cnn_raw.nn.layer import Layer
from cnn_raw.nn.linear import require_window
from cnn_raw.nn.noise import Seed


class WindowPool(Layer):
    """The settings of a pool over size x size windows. They do not overlap unless `stride` says so."""

    def __init__(self, size: int = 2, *, stride: int | None = None, padding: str = "VALID") -> None:
        self.size, self.stride, self.padding = size, stride or size, padding.upper()

    def build(self, x: tf.Tensor, rng: np.random.Generator) -> None:
        require_window(x, self.size, self.padding)


class MaxPool(WindowPool):
    """y[n,i,j,c] = max over u,v of x[n, stride*i+u, stride*j+v, c]. On a tie the first gets the gradient."""

    def __call__(self, x: tf.Tensor, *, training: bool, seed: Seed | None = None) -> tf.Tensor:
        return tf.nn.max_pool2d(x, self.size, self.stride, self.padding)


class AvgPool(WindowPool):
    """y[n,i,j,c] = mean over u,v of x[n, stride*i+u, stride*j+v, c]. Padding does not count."""

    def __call__(self, x: tf.Tensor, *, training: bool, seed: Seed | None = None) -> tf.Tensor:
        return tf.nn.avg_pool2d(x, self.size, self.stride, self.padding)


class GlobalMaxPool(Layer):
    """y[n,c] = max over i,j of x[n,i,j,c]. Ties share the gradient."""

    def __call__(self, x: tf.Tensor, *, training: bool, seed: Seed | None = None) -> tf.Tensor:
        return tf.reduce_max(x, [1, 2])


class GlobalAvgPool(Layer):
    """y[n,c] = mean over i,j of x[n,i,j,c]."""

    def __call__(self, x: tf.Tensor, *, training: bool, seed: Seed | None = None) -> tf.Tensor:
        return tf.reduce_mean(x, [1, 2])
