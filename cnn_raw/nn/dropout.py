"""Dropout."""

import tensorflow as tf

from cnn_raw.nn.layer import Layer
from cnn_raw.nn.noise import Seed, random_bits


class Dropout(Layer):
    """In training, y = 0 with probability `rate`, else x / (1 - rate). In inference, y = x."""

    def __init__(self, rate: float) -> None:
        if not 0 <= rate < 1:
            raise ValueError(f"Dropout needs a rate from 0 up to, but not including, 1; got {rate}")
        self.rate = rate

    def __call__(self, x: tf.Tensor, *, training: bool, seed: Seed | None = None) -> tf.Tensor:
        if not training or self.rate == 0:
            return x
        if seed is None:
            raise ValueError("Dropout needs a seed in training: call the model with seed=(seed, step)")
        keep = random_bits(x, seed) >= round(self.rate * 2**24)
        return x * (tf.cast(keep, x.dtype) * (1 / (1 - self.rate)))
