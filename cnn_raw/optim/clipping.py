"""Gradient clipping."""

from collections.abc import Sequence

import tensorflow as tf


def clip_by_norm(gradients: Sequence[tf.Tensor | None], limit: float) -> list[tf.Tensor | None]:
    """Scales all gradients by one factor, so that their joint norm is at most `limit`."""
    norm = tf.sqrt(sum(tf.reduce_sum(tf.square(g)) for g in gradients if g is not None))
    factor = limit / tf.maximum(norm, limit)
    return [None if g is None else factor * tf.convert_to_tensor(g) for g in gradients]
