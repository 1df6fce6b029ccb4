"""A first layer that is computed from the data and not trained."""

import numpy as np
import tensorflow as tf

from cnn_raw.nn.layer import Layer
from cnn_raw.nn.linear import require_window
from cnn_raw.nn.noise import Seed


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
