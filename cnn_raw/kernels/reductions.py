"""Rules for sums over the batch, and for reductions within each image."""

import functools
import math

import numpy as np
import tensorflow as tf

from cnn_raw.kernels.operands import Operands, static_shape
from cnn_raw.kernels.plan import Node, fused, materialized


def reduction(op: tf.Operation, operands: Operands) -> Node | None:
    x, axes, shape = op.inputs[0], tf.get_static_value(op.inputs[1]), tuple(op.outputs[0].shape)
    if axes is None or not x.dtype.is_floating:
        return None
    axes = sorted({int(axis) % x.shape.rank for axis in np.ravel(axes)})
    if not axes:
        return operands[x]
    if not operands.holds_images(static_shape(x)):
        return None
    if 0 not in axes:
        return within_images(op, axes, operands)
    if op.type not in ("Sum", "Mean") or axes[:3] != [0, 1, 2]:
        return None
    count = x.shape.num_elements() // math.prod(shape) if op.type == "Mean" else 1

    def finish(total: tf.Tensor) -> tf.Tensor:
        total = tf.reshape(tf.reduce_sum(total) if 3 in axes else total, shape)
        return total / count if count > 1 else total

    return Node(finish, (channel_sums(x, operands),), shape)


def channel_sums(x: tf.Tensor, operands: Operands) -> Node:
    """[N, H, W, C] to [C]. A factor for each channel moves out of the sum, so that sums can be shared."""
    if x.op.type == "Neg":
        return Node(tf.negative, (channel_sums(x.op.inputs[0], operands),))
    if x.op.type == "Mul":
        for images, factor in (x.op.inputs, x.op.inputs[::-1]):
            if factor.shape.rank <= 1 and images.shape == x.shape:
                return Node(tf.multiply, (channel_sums(images, operands), operands.whole(factor)))
    if x.op.type == "Square" and x.dtype == tf.float32 and x.op.inputs[0].op.type == "Sub":
        images, centre = x.op.inputs[0].op.inputs
        if centre.shape.rank <= 1 and images.shape == x.shape:
            return squared_distances(operands.images(images), operands.whole(centre), operands)
    node = operands.images(x)
    return operands.once((node, "sums"), lambda: fused(sum_chunk, node, chunked=False))


def squared_distances(x: Node, centre: Node, operands: Operands) -> Node:
    """The sum of (x - centre)^2, without waiting for `centre`, which is usually the batch's mean.

    Each chunk sums squares about its own mean, so a large mean loses nothing; float64 does the rest.
    """

    def moments(x: tf.Tensor) -> tf.Tensor:
        count = x.shape[:3].num_elements()
        mean = sum_chunk(x) / count
        spread, mean = (tf.cast(v, tf.float64) for v in (sum_chunk(tf.square(x - mean)), mean))
        return tf.stack([tf.ones_like(mean), mean, tf.square(mean) + spread / count]) * count

    def total(moments: tf.Tensor, centre: tf.Tensor) -> tf.Tensor:
        (count, first, second), c = tf.unstack(moments), tf.cast(centre, tf.float64)
        return tf.cast(tf.maximum(second - c * (2 * first - c * count), 0), centre.dtype)

    return Node(total, (fused(moments, x, chunked=False), centre))


def sum_chunk(x: tf.Tensor) -> tf.Tensor:
    """Adds long rows first, which vectorizes. Fused into the sum, x would take twice as long."""
    rows = tf.reduce_sum(tf.reshape(materialized(x), [x.shape[0] * x.shape[1], -1]), 0)
    return tf.reduce_sum(tf.reshape(rows, x.shape[2:]), 0)


def within_images(op: tf.Operation, axes: list[int], operands: Operands) -> Node:
    """A reduction that keeps the batch, such as a global pool."""
    shape = tuple(op.outputs[0].shape)
    x = operands.images(op.inputs[0])
    if op.type in ("Max", "Min"):  # the gradient looks for x == max, and x computed twice may round apart
        x = fused(materialized, x, shape=x.shape, keep=True)
        operands.nodes[op.inputs[0].name] = x
    reduce = getattr(tf, f"reduce_{op.type.lower()}")
    keepdims = op.get_attr("keep_dims")
    reduced = fused(functools.partial(reduce, axis=axes, keepdims=keepdims), x, shape=shape)
    return Node(tf.identity, (reduced,), shape, sizes=(operands.batch,))  # a cut, across which x is kept


RULES = dict.fromkeys(("Sum", "Mean", "Max", "Min"), reduction)
