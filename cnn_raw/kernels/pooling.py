"""Max pooling over windows that do not overlap, as elementwise steps that fuse with their neighbours."""

import functools

import numpy as np
import tensorflow as tf

from cnn_raw.kernels.direct import direct, on_batch
from cnn_raw.kernels.operands import Operands
from cnn_raw.kernels.plan import Node, fused


def max_pool(op: tf.Operation, operands: Operands) -> Node | None:
    """The forward pass notes which element won, so the gradient needs neither the input nor the output."""
    window, x = op.get_attr("ksize"), op.inputs[0]
    y = op.outputs[0] if op.type == "MaxPool" else op.inputs[1]
    simple = window == op.get_attr("strides") and window[0] == window[3] == 1 and max(window) <= 4
    if not (
        simple and on_batch(op, operands) and op.get_attr("padding") != b"EXPLICIT" and x.dtype.is_floating
    ):
        return direct(op, operands)
    (_, high, wide, _), (_, rows, columns, _) = window, y.shape
    extra = rows * high - x.shape[1], columns * wide - x.shape[2]  # negative where VALID drops the edge
    before = [max(e, 0) // 2 for e in extra]

    def candidates(x: tf.Tensor) -> list[tf.Tensor]:
        x = reframe(x, before, (rows * high, columns * wide), -np.inf)
        x = tf.reshape(x, [-1, rows, high, columns, wide, x.shape[3]])
        return [x[:, :, u, :, v] for u in range(high) for v in range(wide)]

    def largest(x: tf.Tensor) -> tf.Tensor:
        return functools.reduce(tf.maximum, candidates(x))

    def first_winner(x: tf.Tensor) -> tf.Tensor:
        best, *others = candidates(x)
        winner = tf.zeros(best.shape, tf.int32)
        for k, other in enumerate(others, 1):
            winner, best = tf.where(other > best, k, winner), tf.maximum(best, other)
        return tf.cast(winner, tf.int8)

    def spread(winner: tf.Tensor, dy: tf.Tensor) -> tf.Tensor:
        places = np.arange(high * wide, dtype=np.int8).reshape(high, 1, wide, 1)
        apart = [-1, rows, 1, columns, 1, dy.shape[3]]
        dx = tf.where(tf.reshape(winner, apart) == places, tf.reshape(dy, apart), 0)
        dx = tf.reshape(dx, [-1, rows * high, columns * wide, dy.shape[3]])
        return reframe(dx, [-b for b in before], x.shape[1:3], 0)

    images = operands.images(x)
    if op.type == "MaxPool":
        return fused(largest, images, shape=tuple(y.shape), keep=True)
    return fused(
        spread, fused(first_winner, images, keep=True), operands.images(op.inputs[2]), shape=tuple(x.shape)
    )


def reframe(x: tf.Tensor, before: list[int], size: tuple[int, int], fill: float) -> tf.Tensor:
    """Moves images by `before`, then cuts or fills them to `size`."""
    edges = [(b, s - b - old) for b, s, old in zip(before, size, x.shape[1:3], strict=True)]
    if np.max(edges) > 0:
        x = tf.pad(x, [[0, 0], *np.maximum(edges, 0).tolist(), [0, 0]], constant_values=fill)
    top, left = (max(-b, 0) for b in before)
    return x[:, top : top + size[0], left : left + size[1]] if np.min(edges) < 0 else x


RULES = {"MaxPool": max_pool, "MaxPoolGrad": max_pool, "AvgPool": direct, "AvgPoolGrad": direct}
