"""Losses. A loss maps logits and targets, both [N, classes], to one number an example."""

from collections.abc import Iterable

import tensorflow as tf


def cross_entropy(logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """loss[n] = -sum over k of targets[n,k] * log softmax(logits)[n,k]."""
    shifted = logits - tf.stop_gradient(tf.reduce_max(logits, -1, keepdims=True))  # exp cannot overflow
    log_probabilities = shifted - tf.math.log(tf.reduce_sum(tf.exp(shifted), -1, keepdims=True))
    return -tf.reduce_sum(targets * log_probabilities, -1)


def smooth_labels(targets: tf.Tensor, smoothing: float) -> tf.Tensor:
    """Spreads a share `smoothing` of each target evenly over all classes."""
    return (1 - smoothing) * targets + smoothing / targets.shape[-1]


def l2_penalty(weights: Iterable[tf.Tensor]) -> tf.Tensor:
    """The sum of squares, as in Keras. `tf.nn.l2_loss` is half of it."""
    return sum(tf.reduce_sum(tf.square(w)) for w in weights)
