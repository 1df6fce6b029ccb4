"""The weight update, and the two classic ways to choose its direction."""

from collections.abc import Sequence
from typing import TypeAlias

import tensorflow as tf

Update: TypeAlias = tuple[tf.Tensor, tuple[tf.Tensor, ...]]  # the direction, and the slots' new values


class Optimizer(tf.Module):
    """w -= learning_rate * (direction + weight_decay * w).

    A subclass names its `slots`, which start as zeros shaped like each weight, and writes `direction`.
    The decay is decoupled, as in AdamW: it never passes through the slots.
    """

    slots: tuple[str, ...] = ()
    weight_decay: float = 0.0

    def __new__(cls, *args: object, **kwargs: object) -> "Optimizer":
        optimizer = super().__new__(cls)
        tf.Module.__init__(optimizer)  # so that a subclass's __init__ need not call super()
        return optimizer

    def __init__(self, *, weight_decay: float = 0.0) -> None:
        self.weight_decay = weight_decay

    def build(self, weights: Sequence[tf.Variable]) -> None:
        """Creates fresh state for `weights`. `apply` takes them in the same order."""
        self.steps = tf.Variable(0, dtype=tf.int64, trainable=False, name="steps")
        self.state = [
            [tf.Variable(tf.zeros_like(w), trainable=False, name=slot) for slot in self.slots]
            for w in weights
        ]

    def direction(self, g: tf.Tensor, t: tf.Tensor, *slots: tf.Tensor) -> Update:
        """Where to move against gradient `g` at step `t`, counted from 1."""
        raise NotImplementedError(f"{type(self).__name__} must define direction(self, g, t, *slots)")

    def move(self, w: tf.Tensor, direction: tf.Tensor, learning_rate: tf.Tensor) -> tf.Tensor:
        """The weight's next value."""
        return w - learning_rate * (direction + self.weight_decay * w)

    def apply(
        self, gradients: Sequence[tf.Tensor | None], weights: Sequence[tf.Variable], learning_rate: tf.Tensor
    ) -> None:
        """Takes one step. A weight whose gradient is None stays as it is."""
        t = self.steps.assign_add(1)
        for g, w, slots in zip(gradients, weights, self.state, strict=True):
            if g is None:
                continue
            direction, values = self.direction(tf.convert_to_tensor(g), tf.cast(t, w.dtype), *slots)
            w.assign(self.move(w, direction, tf.cast(learning_rate, w.dtype)))
            for slot, value in zip(slots, values, strict=True):
                slot.assign(value)


class SGD(Optimizer):
    """v = momentum * v + g. The direction is v or, with Nesterov's look ahead, g + momentum * v.

    Keras keeps learning_rate * v instead, which differs only while the rate changes.
    """

    slots = ("v",)

    def __init__(self, momentum: float = 0.0, *, nesterov: bool = False, weight_decay: float = 0.0) -> None:
        self.momentum, self.nesterov, self.weight_decay = momentum, nesterov, weight_decay

    def direction(self, g: tf.Tensor, t: tf.Tensor, v: tf.Tensor) -> Update:  # type: ignore[override]
        v = self.momentum * v + g
        return (g + self.momentum * v if self.nesterov else v), (v,)


class Adam(Optimizer):
    """The moving average m of g, over the root of the moving average v of g squared.

    As in Keras, epsilon is added before the correction for starting at zero; the paper adds it after.
    """

    slots = ("m", "v")

    def __init__(
        self, beta1: float = 0.9, beta2: float = 0.999, epsilon: float = 1e-7, *, weight_decay: float = 0.0
    ) -> None:
        self.beta1, self.beta2, self.epsilon, self.weight_decay = beta1, beta2, epsilon, weight_decay

    def direction(self, g: tf.Tensor, t: tf.Tensor, m: tf.Tensor, v: tf.Tensor) -> Update:  # type: ignore[override]
        m = self.beta1 * m + (1 - self.beta1) * g
        v = self.beta2 * v + (1 - self.beta2) * tf.square(g)
        correction = tf.sqrt(1 - self.beta2**t) / (1 - self.beta1**t)
        return correction * m / (tf.sqrt(v) + self.epsilon), (m, v)
