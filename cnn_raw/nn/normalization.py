"""Layers that normalize: over the batch, the channels or groups of them; and a whitening first layer."""

import numpy as np
import tensorflow as tf

from cnn_raw.errors import UserError
from cnn_raw.nn.initializers import Initializer, ones, zeros
from cnn_raw.nn.layer import Layer
from cnn_raw.nn.noise import Seed
from cnn_raw.nn.padding import require_window


def batch_mean(x: tf.Tensor) -> tf.Tensor:
    """The mean of each channel over the whole batch, on all replicas: [N, ..., C] to [C]."""
    axes = list(range(x.shape.rank - 1))
    context = tf.distribute.get_replica_context()
    if context.num_replicas_in_sync == 1:
        return tf.reduce_mean(x, axes)
    count = tf.cast(tf.size(x) // x.shape[-1], x.dtype)
    total, count = context.all_reduce("SUM", [tf.reduce_sum(x, axes), count])
    return total / count


class BatchNorm(Layer):
    """y = gamma * (x - mean) / sqrt(variance + epsilon) + beta, for each channel.

    Training takes the batch's mean and biased variance, and keeps moving averages of both for inference.
    `scale=False` leaves gamma out. From Ioffe and Szegedy, 2015.
    """

    def __init__(
        self,
        momentum: float = 0.99,
        epsilon: float = 1e-3,
        *,
        scale: bool = True,
        gamma_init: Initializer = ones,
        beta_init: Initializer = zeros,
        mean_init: Initializer = zeros,
        variance_init: Initializer = ones,
    ) -> None:
        self.momentum, self.epsilon, self.scale = momentum, epsilon, scale
        self.gamma_init, self.beta_init = gamma_init, beta_init
        self.mean_init, self.variance_init = mean_init, variance_init

    def build(self, x: tf.Tensor, rng: np.random.Generator) -> None:
        shape = (x.shape[-1],)
        if self.scale:
            self.gamma = tf.Variable(self.gamma_init(shape, rng), dtype=x.dtype, name="gamma")
        # An optimizer's Group can pick these out by name.
        self.beta = tf.Variable(self.beta_init(shape, rng), dtype=x.dtype, name="batch_norm/beta")
        shared = {
            "dtype": x.dtype,
            "trainable": False,
            "aggregation": tf.VariableAggregation.ONLY_FIRST_REPLICA,
        }
        self.mean = tf.Variable(self.mean_init(shape, rng), name="mean", **shared)
        self.variance = tf.Variable(self.variance_init(shape, rng), name="variance", **shared)

    def __call__(self, x: tf.Tensor, *, training: bool, seed: Seed | None = None) -> tf.Tensor:
        dtype = self.mean.dtype  # statistics keep full precision when x has half
        wide = tf.cast(x, dtype)
        if training:
            mean = batch_mean(wide)
            # This is the variance for any fixed centre, and so has its derivatives of every order. Holding
            # the centre fixed spares the gradient one pass over the batch.
            centre = tf.stop_gradient(mean)
            variance = batch_mean(tf.square(wide - centre)) - tf.square(mean - centre)
            self.mean.assign(self.momentum * self.mean + (1 - self.momentum) * mean)
            self.variance.assign(self.momentum * self.variance + (1 - self.momentum) * variance)
        else:
            mean, variance = self.mean, self.variance
        gain = tf.math.rsqrt(variance + self.epsilon)  # [C]
        if self.scale:
            gain *= tf.cast(self.gamma, dtype)
        return tf.cast((wide - mean) * gain, x.dtype) + self.beta


class LayerNorm(Layer):
    """y = gamma * (x - mean) / sqrt(variance + epsilon) + beta, with each pixel's own mean and variance.

    They are taken over the channels, in training and inference alike (Ba and others, 2016; for images, as
    in ConvNeXt). Keras's default epsilon is 1e-3.
    """

    def __init__(
        self, epsilon: float = 1e-5, *, gamma_init: Initializer = ones, beta_init: Initializer = zeros
    ) -> None:
        self.epsilon, self.gamma_init, self.beta_init = epsilon, gamma_init, beta_init

    def build(self, x: tf.Tensor, rng: np.random.Generator) -> None:
        self.gamma = tf.Variable(self.gamma_init((x.shape[-1],), rng), dtype=x.dtype, name="gamma")
        self.beta = tf.Variable(self.beta_init((x.shape[-1],), rng), dtype=x.dtype, name="beta")

    def average(self, x: tf.Tensor) -> tf.Tensor:
        """The mean of the values that are normalized together, in a shape that broadcasts against x."""
        return tf.reduce_mean(x, -1, keepdims=True)

    def __call__(self, x: tf.Tensor, *, training: bool, seed: Seed | None = None) -> tf.Tensor:
        wide = tf.cast(x, tf.float32) if x.dtype.size < 4 else x  # statistics keep full precision
        centred = wide - self.average(wide)
        normalized = centred * tf.math.rsqrt(self.average(tf.square(centred)) + self.epsilon)
        return tf.cast(normalized, x.dtype) * self.gamma + self.beta


class GroupNorm(LayerNorm):
    """As `LayerNorm`, with the mean and variance of each image's pixels in each of `groups` runs of channels.

    From Wu and He, 2018. A group for each channel makes it instance normalization.
    """

    def __init__(
        self,
        groups: int = 32,
        epsilon: float = 1e-5,
        *,
        gamma_init: Initializer = ones,
        beta_init: Initializer = zeros,
    ) -> None:
        super().__init__(epsilon, gamma_init=gamma_init, beta_init=beta_init)
        self.groups = groups

    def build(self, x: tf.Tensor, rng: np.random.Generator) -> None:
        if x.shape[-1] % self.groups:
            raise UserError(
                f"GroupNorm cannot cut {x.shape[-1]} channels into {self.groups} equal groups. "
                "Choose a number of groups that divides them"
            )
        super().build(x, rng)

    def average(self, x: tf.Tensor) -> tf.Tensor:
        pixel_axes, width = range(1, x.shape.rank - 1), x.shape[-1] // self.groups
        of_channels = tf.reshape(tf.reduce_mean(x, list(pixel_axes)), [-1, self.groups, width])
        of_groups = tf.tile(tf.reduce_mean(of_channels, -1, keepdims=True), [1, 1, width])
        return tf.reshape(of_groups, [-1, *(1 for _ in pixel_axes), x.shape[-1]])  # [N, 1, 1, C]


class PatchWhitening(Layer):
    """An unpadded convolution whose outputs are uncorrelated, with unit variance, on the sample batch.

    With (value, vector) the eigenpairs of the patches' second moment, the filters are plus and minus
    vector / sqrt(value + epsilon): both signs, so that the next activation loses nothing. That makes
    2 * size * size * C filters. From Keller Jordan, arXiv 2404.00498, after David Page.
    """

    def __init__(self, size: int = 2, *, stride: int = 1, epsilon: float = 5e-4) -> None:
        self.size, self.stride, self.epsilon = size, stride, epsilon

    def build(self, x: tf.Tensor, rng: np.random.Generator) -> None:
        require_window(x, self.size, "VALID")
        window = (self.size, self.size, x.shape[-1])
        patches = np.lib.stride_tricks.sliding_window_view(np.asarray(x), window, axis=(1, 2, 3))
        patches = patches.reshape(-1, np.prod(window)).astype(np.float64)
        values, vectors = np.linalg.eigh(patches.T @ patches / len(patches))
        w = (vectors / np.sqrt(values + self.epsilon)).reshape(*window, -1)
        self.w = tf.Variable(np.concatenate([w, -w], -1), dtype=x.dtype, trainable=False, name="w")

    def __call__(self, x: tf.Tensor, *, training: bool, seed: Seed | None = None) -> tf.Tensor:
        return tf.nn.conv2d(x, tf.cast(self.w, x.dtype), self.stride, "VALID")
