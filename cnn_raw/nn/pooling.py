"""Pooling, over windows and over the whole image."""

import numpy as np
import tensorflow as tf

from cnn_raw.errors import UserError
from cnn_raw.nn.layer import Layer
from cnn_raw.nn.noise import Seed
from cnn_raw.nn.padding import Padding, checked_padding, margins, require_window


class WindowPool(Layer):
    """The settings of a pool over size x size windows. They do not overlap unless `stride` says so.

    `padding` is as in `Conv2D`, but takes no part in a maximum or a mean; PyTorch's mean counts it. A number
    is padded by hand: TensorFlow has no second derivative for such a max pool, and no such average pool.
    """

    def __init__(self, size: int = 2, *, stride: int | None = None, padding: Padding = "VALID") -> None:
        self.size, self.stride, self.padding = size, stride or size, checked_padding(padding)
        if isinstance(self.padding, int) and self.padding >= size:
            raise UserError(
                f"a padding of {padding} would fill whole {size}x{size} windows. Use a smaller one"
            )

    def build(self, x: tf.Tensor, rng: np.random.Generator) -> None:
        require_window(x, self.size, self.padding)


class MaxPool(WindowPool):
    """y[n,i,j,c] = max over u,v of x[n, stride*i+u, stride*j+v, c]. On a tie the first gets the gradient."""

    def __call__(self, x: tf.Tensor, *, training: bool, seed: Seed | None = None) -> tf.Tensor:
        # In a graph, TensorFlow's second derivative comes out as zero if its pool keeps the shape.
        if self.size == 1:
            return x[:, :: self.stride, :: self.stride]
        if self.padding == "VALID" or (self.padding == "SAME" and self.stride > 1 and x.shape[1:3] != (1, 1)):
            return tf.nn.max_pool2d(x, self.size, self.stride, self.padding)
        x = tf.pad(x, margins(x, self.size, self.stride, self.padding), constant_values=-np.inf)
        return tf.nn.max_pool2d(x, self.size, self.stride, "VALID")


class AvgPool(WindowPool):
    """y[n,i,j,c] = mean over u,v of x[n, stride*i+u, stride*j+v, c]. Padding does not count."""

    def __call__(self, x: tf.Tensor, *, training: bool, seed: Seed | None = None) -> tf.Tensor:
        if isinstance(self.padding, str):
            return tf.nn.avg_pool2d(x, self.size, self.stride, self.padding)
        edges = margins(x, self.size, self.stride, self.padding)
        mean, share_inside = (
            tf.nn.avg_pool2d(tf.pad(values, edges), self.size, self.stride, "VALID")
            for values in (x, tf.ones([1, *x.shape[1:3], 1], x.dtype))
        )
        return mean / share_inside


class GlobalMaxPool(Layer):
    """y[n,c] = max over i,j of x[n,i,j,c]. Ties share the gradient."""

    def __call__(self, x: tf.Tensor, *, training: bool, seed: Seed | None = None) -> tf.Tensor:
        return tf.reduce_max(x, [1, 2])


class GlobalAvgPool(Layer):
    """y[n,c] = mean over i,j of x[n,i,j,c]."""

    def __call__(self, x: tf.Tensor, *, training: bool, seed: Seed | None = None) -> tf.Tensor:
        return tf.reduce_mean(x, [1, 2])
