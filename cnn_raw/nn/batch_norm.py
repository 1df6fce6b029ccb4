"""Batch normalization."""

import numpy as np
import tensorflow as tf

from cnn_raw.nn.layer import Layer
from cnn_raw.nn.noise import Seed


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
    `scale=False` leaves gamma out.
    """

    def __init__(self, momentum: float = 0.99, epsilon: float = 1e-3, *, scale: bool = True) -> None:
        self.momentum, self.epsilon, self.scale = momentum, epsilon, scale

    def build(self, x: tf.Tensor, rng: np.random.Generator) -> None:
        zeros, ones = tf.zeros(x.shape[-1], x.dtype), tf.ones(x.shape[-1], x.dtype)
        if self.scale:
            self.gamma = tf.Variable(ones, name="gamma")
        self.beta = tf.Variable(zeros, name="batch_norm/beta")  # an optimizer's Group can pick these out
        shared = {"trainable": False, "aggregation": tf.VariableAggregation.ONLY_FIRST_REPLICA}
        self.mean = tf.Variable(zeros, name="mean", **shared)
        self.variance = tf.Variable(ones, name="variance", **shared)

    def __call__(self, x: tf.Tensor, *, training: bool, seed: Seed | None = None) -> tf.Tensor:
        dtype = self.mean.dtype  # statistics keep full precision when x has half
        wide = tf.cast(x, dtype)
        if training:
            mean = batch_mean(wide)
            # The variance's slope in the mean is zero, so that branch of the gradient is skipped.
            variance = batch_mean(tf.square(wide - tf.stop_gradient(mean)))
            self.mean.assign(self.momentum * self.mean + (1 - self.momentum) * mean)
            self.variance.assign(self.momentum * self.variance + (1 - self.momentum) * variance)
        else:
            mean, variance = self.mean, self.variance
        gain = tf.math.rsqrt(variance + self.epsilon)  # [C]
        if self.scale:
            gain *= tf.cast(self.gamma, dtype)
        return tf.cast((wide - mean) * gain, x.dtype) + self.beta
