"""Muon (Keller Jordan and others, 2024), in the form of the CIFAR-10 speed runs."""

import math

import tensorflow as tf

from cnn_raw.optim.optimizer import SGD, Update


def orthogonalize(g: tf.Tensor, iterations: int) -> tf.Tensor:
    """Pushes every singular value of a matrix towards 1 by Newton-Schulz steps, keeping the vectors."""
    if g.shape[0] < g.shape[1]:  # x^T x is then the smaller product
        return tf.transpose(orthogonalize(tf.transpose(g), iterations))
    x = g / (tf.norm(g) + 1e-7)
    for _ in range(iterations):
        a = tf.matmul(x, x, transpose_a=True)
        x = 3.4445 * x + x @ (-4.7750 * a + 2.0315 * a @ a)
    return x


class Muon(SGD):
    """Nesterov momentum, orthogonalized as a [everything else, outputs] matrix.

    With `renormalize`, each weight is scaled to norm sqrt(outputs) before it moves, which suits filters
    that batch norm follows. Vectors, such as biases, get the momentum alone. Keras's Muon skips filters.
    """

    def __init__(
        self,
        momentum: float = 0.6,
        iterations: int = 3,
        *,
        renormalize: bool = True,
        weight_decay: float = 0,
        decay_vectors: bool = True,
    ) -> None:
        super().__init__(momentum, nesterov=True, weight_decay=weight_decay, decay_vectors=decay_vectors)
        self.iterations, self.renormalize = iterations, renormalize

    def direction(self, g: tf.Tensor, t: tf.Tensor, v: tf.Tensor) -> Update:  # type: ignore[override]
        d, slots = super().direction(g, t, v)
        if g.shape.rank > 1:
            d = tf.reshape(orthogonalize(tf.reshape(d, [-1, g.shape[-1]]), self.iterations), g.shape)
        return d, slots

    def move(self, w: tf.Tensor, direction: tf.Tensor, learning_rate: tf.Tensor) -> tf.Tensor:
        if self.renormalize and w.shape.rank > 1:
            w = w * (math.sqrt(w.shape[-1]) / (tf.norm(w) + 1e-12))
        return super().move(w, direction, learning_rate)
