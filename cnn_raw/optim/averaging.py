"""Weight averaging."""

from collections.abc import Sequence

import tensorflow as tf


class WeightAverage(tf.Module):
    """The mean of the weights so far, where the weights of k steps ago count decay**k.

    The counts are normalized, so the starting weights play no part. Keras's EMA does not normalize.
    """

    def __init__(self, weights: Sequence[tf.Variable], decay: float) -> None:
        super().__init__()
        self.decay = decay
        self.count = tf.Variable(0.0, trainable=False, name="count")
        self.means = [tf.Variable(w, trainable=False, name="mean") for w in weights]

    def update(self, weights: Sequence[tf.Variable]) -> None:
        """Takes in the weights after a step."""
        count = self.count.assign(self.decay * self.count + 1)
        for mean, w in zip(self.means, weights, strict=True):
            mean.assign_add((w - mean) / tf.cast(count, w.dtype))
