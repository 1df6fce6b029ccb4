"""Dropout, of single values and of whole branches."""

import tensorflow as tf

from cnn_raw.nn.layer import Layer
from cnn_raw.nn.noise import Seed, random_bits


class Dropout(Layer):
    """In training, y = 0 with probability `rate`, else x / (1 - rate). In inference, y = x.

    From Srivastava and others, 2014.
    """

    def __init__(self, rate: float) -> None:
        if not 0 <= rate < 1:
            raise ValueError(f"{type(self).__name__} needs a rate of at least 0 and below 1, not {rate}")
        self.rate = rate

    def draw(self, x: tf.Tensor, seed: Seed) -> tf.Tensor:
        """A uniform integer below 2**24 for each thing that may be dropped."""
        return random_bits(x, seed)

    def __call__(self, x: tf.Tensor, *, training: bool, seed: Seed | None = None) -> tf.Tensor:
        if not training or self.rate == 0:
            return x
        if seed is None:
            raise ValueError(
                f"{type(self).__name__} needs a seed in training: pass the model seed=(seed, step)"
            )
        keep = self.draw(x, seed) >= round(self.rate * 2**24)
        return x * (tf.cast(keep, x.dtype) * (1 / (1 - self.rate)))


class StochasticDepth(Dropout):
    """Dropout of all of an image's values at once. Last in a `Residual`, it makes that image skip the block.

    From Huang and others, 2016. As in timm's DropPath, each image has its own draw, and training rescales.
    """

    def draw(self, x: tf.Tensor, seed: Seed) -> tf.Tensor:
        return random_bits(x[(slice(None), *[slice(1)] * (x.shape.rank - 1))], seed)  # [N, 1, 1, 1]
