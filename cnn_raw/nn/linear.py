"""The layers that multiply by weights: convolution and dense."""

import numpy as np
import tensorflow as tf

from cnn_raw.errors import UserError
from cnn_raw.nn.initializers import Initializer, glorot_uniform
from cnn_raw.nn.layer import Layer
from cnn_raw.nn.noise import Seed


def require_window(x: tf.Tensor, size: int, padding: str) -> None:
    """Refuses an image that an unpadded window does not fit into."""
    if padding == "VALID" and min(x.shape[1:3]) < size:
        raise UserError(
            f"the images are too small for this network: a {size}x{size} window meets a "
            f"{x.shape[1]}x{x.shape[2]} input. Use a larger --image_size or another recipe"
        )


class Conv2D(Layer):
    """y[n,i,j,o] = b[o] + sum over u,v,c of x[n, stride*i+u, stride*j+v, c] * w[u,v,c,o].

    "SAME" pads x with zeros so that H' = ceil(H / stride); "VALID" does not pad. Keras defaults to "VALID".
    """

    def __init__(
        self,
        filters: int,
        size: int = 3,
        *,
        stride: int = 1,
        padding: str = "SAME",
        bias: bool = True,
        init: Initializer = glorot_uniform,
    ) -> None:
        self.filters, self.size, self.stride, self.padding = filters, size, stride, padding.upper()
        self.bias, self.init = bias, init

    def build(self, x: tf.Tensor, rng: np.random.Generator) -> None:
        require_window(x, self.size, self.padding)
        shape = (self.size, self.size, x.shape[-1], self.filters)
        self.w = tf.Variable(self.init(shape, rng), dtype=x.dtype, name="w")
        if self.bias:
            self.b = tf.Variable(tf.zeros(self.filters, x.dtype), name="b")

    def __call__(self, x: tf.Tensor, *, training: bool, seed: Seed | None = None) -> tf.Tensor:
        y = tf.nn.conv2d(x, self.w, self.stride, self.padding)  # [N, H', W', filters]
        return y + self.b if self.bias else y


class Dense(Layer):
    """y[n,o] = b[o] + sum over c of x[n,c] * w[c,o]."""

    def __init__(self, units: int, *, bias: bool = True, init: Initializer = glorot_uniform) -> None:
        self.units, self.bias, self.init = units, bias, init

    def build(self, x: tf.Tensor, rng: np.random.Generator) -> None:
        self.w = tf.Variable(self.init((x.shape[-1], self.units), rng), dtype=x.dtype, name="w")
        if self.bias:
            self.b = tf.Variable(tf.zeros(self.units, x.dtype), name="b")

    def __call__(self, x: tf.Tensor, *, training: bool, seed: Seed | None = None) -> tf.Tensor:
        y = tf.matmul(x, self.w)  # [N, units]
        return y + self.b if self.bias else y


class Flatten(Layer):
    """[N, H, W, C] becomes [N, H * W * C]."""

    def __call__(self, x: tf.Tensor, *, training: bool, seed: Seed | None = None) -> tf.Tensor:
        return tf.reshape(x, [-1, x.shape[1:].num_elements()])


class Scale(Layer):
    """y = factor * x, with a fixed factor."""

    def __init__(self, factor: float) -> None:
        self.factor = factor

    def __call__(self, x: tf.Tensor, *, training: bool, seed: Seed | None = None) -> tf.Tensor:
        return self.factor * x
