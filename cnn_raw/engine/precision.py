"""Mixed precision: layers compute in a half type, while weights, loss and updates stay in float32."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import tensorflow as tf

from cnn_raw import nn
from cnn_raw.engine.probe import rewired

HALVES = {"mixed_float16": tf.float16, "mixed_bfloat16": tf.bfloat16}


def in_precision(model: nn.Layer, half: tf.DType | None) -> AbstractContextManager[nn.Layer]:
    """With a `half` type, a view of the model that reads each trainable weight through a cast."""

    def cast(old: Any, new: Any) -> Any:
        return tf.cast(old, half) if isinstance(old, tf.Variable) and old.trainable else new

    return rewired(model, cast) if half else nullcontext(model)


class LossScale(tf.Module):
    """Differentiates scale * loss, so that small gradients do not round to zero in float16.

    A step whose gradients overflow is skipped and halves the scale; `period` good steps in a row double it.
    bfloat16 has the range of float32, and needs none.
    """

    def __init__(self, scale: float = 2.0**15, period: int = 2000) -> None:
        super().__init__()
        self.period = period
        self.scale = tf.Variable(scale, trainable=False, name="scale")
        self.good_steps = tf.Variable(0, dtype=tf.int64, trainable=False, name="good_steps")

    def gradients(
        self, tape: tf.GradientTape, loss: tf.Tensor, weights: Sequence[tf.Variable]
    ) -> list[tf.Tensor | None]:
        scaled = tape.gradient(loss, weights, output_gradients=self.scale.read_value())
        return [None if g is None else tf.convert_to_tensor(g) / self.scale for g in scaled]

    def unless_overflow(self, gradients: Sequence[tf.Tensor | None], *moves: Callable[[], None]) -> None:
        def update() -> None:
            for move in moves:
                move()

        finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(g)) for g in gradients if g is not None])
        # At a scale of 1 the fault lies in the gradient, so the step goes ahead and the run reports it.
        tf.cond(finite | (self.scale <= 1), update, lambda: None)
        good_steps = (self.good_steps + 1) * tf.cast(finite, tf.int64)
        factor = tf.where(finite, tf.where(good_steps == self.period, 2.0, 1.0), 0.5)
        self.scale.assign(tf.clip_by_value(self.scale * factor, 1, 2.0**64))
        self.good_steps.assign(good_steps % self.period)
