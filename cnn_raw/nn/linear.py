"""The layers that multiply by weights: convolution and dense."""

from typing import Any

import numpy as np
import tensorflow as tf

from cnn_raw.errors import UserError
from cnn_raw.nn.initializers import Initializer, constant, glorot_uniform, zeros
from cnn_raw.nn.layer import Layer
from cnn_raw.nn.noise import Seed
from cnn_raw.nn.padding import Padding, checked_padding, margins, require_window


class Conv2D(Layer):
    """y[n,i,j,o] = b[o] + sum over u,v,c of x[n, stride*i+dilation*u, stride*j+dilation*v, c] * w[u,v,c,o].

    "SAME" pads x with zeros so that H' = ceil(H / stride); "VALID" does not pad; a number pads each edge by
    that much, as in PyTorch. Keras defaults to "VALID". With `groups`, the channels and the filters are cut
    into that many parts, and each part of the filters sees only its own part of the channels (Krizhevsky
    and others, 2012).
    """

    def __init__(
        self,
        filters: int,
        size: int = 3,
        *,
        stride: int = 1,
        padding: Padding = "SAME",
        dilation: int = 1,
        groups: int = 1,
        bias: bool = True,
        init: Initializer = glorot_uniform,
        bias_init: Initializer = zeros,
    ) -> None:
        self.filters, self.size, self.stride, self.padding = filters, size, stride, checked_padding(padding)
        self.dilation, self.groups = dilation, groups
        self.bias, self.init, self.bias_init = bias, init, bias_init

    def build(self, x: tf.Tensor, rng: np.random.Generator) -> None:
        require_window(x, self.dilation * (self.size - 1) + 1, self.padding)
        if x.shape[-1] % self.groups or self.filters % self.groups:
            raise UserError(
                f"Conv2D cannot cut {x.shape[-1]} channels and {self.filters} filters into {self.groups} "
                "equal groups. Choose a number of groups that divides both"
            )
        shape = (self.size, self.size, x.shape[-1] // self.groups, self.filters)
        self.w = tf.Variable(self.init(shape, rng), dtype=x.dtype, name="w")
        if self.bias:
            self.b = tf.Variable(self.bias_init((self.filters,), rng), dtype=x.dtype, name="b")

    def __call__(self, x: tf.Tensor, *, training: bool, seed: Seed | None = None) -> tf.Tensor:
        if self.dilation == 1:
            y = convolve(x, self.w, self.stride, self.padding, self.groups)  # [N, H', W', filters]
        else:
            y = convolve_dilated(x, self.w, self.stride, self.padding, self.groups, self.dilation)
        return y + self.b if self.bias else y


class DepthwiseConv2D(Conv2D):
    """A `Conv2D` with a group for each channel, and `multiplier` filters in it (Howard and others, 2017).

    w is [size, size, 1, C * multiplier]; Keras holds the same numbers as [size, size, C, multiplier].
    The other arguments are `Conv2D`'s.
    """

    def __init__(self, size: int = 3, *, multiplier: int = 1, **options: Any) -> None:
        super().__init__(multiplier, size, **options)
        self.multiplier = multiplier

    def build(self, x: tf.Tensor, rng: np.random.Generator) -> None:
        self.groups, self.filters = x.shape[-1], x.shape[-1] * self.multiplier
        super().build(x, rng)


def convolve(x: tf.Tensor, w: tf.Tensor, stride: int, padding: Padding, groups: int) -> tf.Tensor:
    """Groups go one by one, since on a CPU TensorFlow's grouped convolution has gradients in float32 only."""
    if x.shape[0] == 1 and tf.executing_eagerly():  # without AVX-512, oneDNN is 100 times as fast on two
        return convolve(tf.concat([x, x], 0), w, stride, padding, groups)[:1]
    if w.shape[0] == 1 and stride > 1 and w.shape[2] < 16 and padding in ("SAME", "VALID", 0):
        x, stride = x[:, ::stride, ::stride], 1  # on few channels, oneDNN gets this filter's gradient wrong
    edges = padding if isinstance(padding, str) else margins(x, w.shape[0], stride, padding)
    if groups == 1:
        return tf.nn.conv2d(x, w, stride, edges)
    if groups == x.shape[-1]:
        by_channel = tf.reshape(w, [*w.shape[:2], groups, -1])
        return tf.nn.depthwise_conv2d(x, by_channel, [1, stride, stride, 1], edges)
    parts = zip(tf.split(x, groups, -1), tf.split(w, groups, -1), strict=True)
    return tf.concat([tf.nn.conv2d(channels, filters, stride, edges) for channels, filters in parts], -1)


def convolve_dilated(
    x: tf.Tensor, w: tf.Tensor, stride: int, padding: Padding, groups: int, dilation: int
) -> tf.Tensor:
    """Deals the pixels into dilation**2 smaller images, and convolves each (Yu and Koltun, 2016).

    On a CPU, TensorFlow's own dilation has gradients only in float32 and without a stride.
    """
    x = tf.pad(x, margins(x, dilation * (w.shape[0] - 1) + 1, stride, padding))
    spare = [[0, -side % dilation] for side in x.shape[1:3]]
    y = convolve(tf.space_to_batch(x, [dilation, dilation], spare), w, 1, "VALID", groups)
    return tf.batch_to_space(y, [dilation, dilation], spare)[:, ::stride, ::stride]


class Dense(Layer):
    """y[n,o] = b[o] + sum over c of x[n,c] * w[c,o]."""

    def __init__(
        self,
        units: int,
        *,
        bias: bool = True,
        init: Initializer = glorot_uniform,
        bias_init: Initializer = zeros,
    ) -> None:
        self.units, self.bias, self.init, self.bias_init = units, bias, init, bias_init

    def build(self, x: tf.Tensor, rng: np.random.Generator) -> None:
        self.w = tf.Variable(self.init((x.shape[-1], self.units), rng), dtype=x.dtype, name="w")
        if self.bias:
            self.b = tf.Variable(self.bias_init((self.units,), rng), dtype=x.dtype, name="b")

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


class LayerScale(Layer):
    """y = gamma[c] * x, with a learned gamma. It ends a residual branch (Touvron and others, 2021)."""

    def __init__(self, init: Initializer | float = 1e-6) -> None:
        self.init = init if callable(init) else constant(init)

    def build(self, x: tf.Tensor, rng: np.random.Generator) -> None:
        self.gamma = tf.Variable(self.init((x.shape[-1],), rng), dtype=x.dtype, name="gamma")

    def __call__(self, x: tf.Tensor, *, training: bool, seed: Seed | None = None) -> tf.Tensor:
        return x * self.gamma
