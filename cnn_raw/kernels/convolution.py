"""The rule that picks a way to convolve, from shapes alone, for a convolution and its two gradients."""

import functools
import math

import numpy as np
import tensorflow as tf

from cnn_raw.kernels import direct
from cnn_raw.kernels.operands import Operands
from cnn_raw.kernels.plan import CHUNK, HWNC, Node, chunk_sizes, fused, materialized
from cnn_raw.kernels.winograd import MOST_POINTS, Axis, Winograd

FEW = 4  # input channels, up to which patches beat transforms
WIDE = 2  # a chunk is at least this many times the transformed filter, which every chunk reads


def convolution(op: tf.Operation, operands: Operands) -> Node | None:
    a, b, *rest = op.inputs
    x, w, y = {
        "Conv2D": (a, b, op.outputs[0]),
        "Conv2DBackpropInput": (op.outputs[0], b, *rest),
        "Conv2DBackpropFilter": (a, op.outputs[0], *rest),
    }[op.type]
    ordinary = set(op.get_attr("dilations")) == {1} and op.get_attr("padding") != b"EXPLICIT"
    if not (
        ordinary and direct.on_batch(op, operands) and x.shape[3] == w.shape[2] and x.dtype == tf.float32
    ):
        return direct.direct(op, operands)
    strides = op.get_attr("strides")[1:3]
    axes = []
    for inputs, outputs, taps, stride in zip(x.shape[1:3], y.shape[1:3], w.shape[:2], strides, strict=True):
        before = max((outputs - 1) * stride + taps - inputs, 0) // 2
        axes.append(Axis(inputs, outputs, taps, before, math.ceil(outputs / max(MOST_POINTS - taps + 1, 1))))
    if w.shape[2] <= FEW and op.type != "Conv2DBackpropInput":
        return by_patches(op, operands, axes, strides, x, w, y)
    if strides == [1, 1] and saves_work(Winograd(*axes), x.shape[0], *w.shape[2:]):
        return by_winograd(op, operands, Winograd(*axes), x, w, y)
    return direct.direct(op, operands)


def saves_work(method: Winograd, batch: int, channels: int, filters: int) -> bool:
    """Counts an image's multiplications in the three passes. oneDNN's direct sum runs below the peak rate."""
    rows, columns = method
    taps, weights = rows.taps * columns.taps, channels * filters
    transform = rows.outputs * columns.length * (columns.outputs + rows.length)
    work = 3 * rows.length * columns.length * weights + 2 * transform * (channels + filters)
    work += 8 * rows.points * columns.points * taps * weights // batch  # the filter's, bound by memory
    direct = 3 * rows.outputs * columns.outputs * taps * weights
    return taps > 1 and max(rows.taps, columns.taps) <= 5 and work < 1.2 * direct


def by_winograd(
    op: tf.Operation, operands: Operands, method: Winograd, x: tf.Tensor, w: tf.Tensor, y: tf.Tensor
) -> Node:
    """Each of x, w and dy is transformed once, for the output and both gradients."""
    (rows, columns), (channels, filters) = method, w.shape[2:]
    image = rows.length * columns.length * (channels + filters)
    kernel = rows.length * columns.points * channels * filters
    sizes = chunk_sizes(operands.batch, max(CHUNK, WIDE * kernel) / image)

    def transformed(side: str, tensor: tf.Tensor) -> Node:
        images, forth = operands.images(tensor), functools.partial(method.forth, side)
        return operands.once((images, method, side, sizes), lambda: Node(forth, (images,), None, HWNC, sizes))

    shape = tuple(op.outputs[0].shape)
    if op.type == "Conv2DBackpropFilter":
        inputs = transformed("inputs", x), transformed("outputs", y)
        return Node(method.filter_gradient, inputs, shape, None, sizes, summed=True)
    weights = operands.whole(w)
    u = operands.once((weights, method), lambda: Node(method.filter, (weights,)))
    if op.type == "Conv2D":
        return Node(method.output, (transformed("inputs", x), u), shape, HWNC, sizes)
    return Node(method.input_gradient, (transformed("outputs", y), u), shape, HWNC, sizes)


def by_patches(
    op: tf.Operation,
    operands: Operands,
    axes: list[Axis],
    strides: list[int],
    x: tf.Tensor,
    w: tf.Tensor,
    y: tf.Tensor,
) -> Node:
    """One matrix product with the windows of x, [taps * C, H', W', N], for a first layer."""
    (rows, columns), (down, across), shape = axes, strides, tuple(op.outputs[0].shape)
    filters = w.shape[3]
    sizes = chunk_sizes(
        operands.batch, CHUNK / (math.prod(y.shape[1:3]) * (math.prod(w.shape[:3]) + filters))
    )

    def windows(x: tf.Tensor) -> tf.Tensor:
        edges = [(axis.before, axis.taps) for axis in axes]
        x = materialized(tf.pad(tf.transpose(x, [3, 0, 1, 2]), [(0, 0), *edges, (0, 0)]))
        c, i, j = np.ix_(
            np.arange(x.shape[0]), down * np.arange(rows.outputs), across * np.arange(columns.outputs)
        )
        places = [
            (c * x.shape[1] + i + u) * x.shape[2] + j + v for u, v in np.ndindex(rows.taps, columns.taps)
        ]
        return tf.gather(tf.reshape(x, [-1, x.shape[3]]), np.concatenate(places).astype(np.int32))

    def output(p: tf.Tensor, w: tf.Tensor) -> tf.Tensor:
        y = tf.matmul(tf.reshape(p, [p.shape[0], -1]), tf.reshape(w, [-1, filters]), transpose_a=True)
        return tf.reshape(y, [*p.shape[1:], filters])

    def filter_gradient(p: tf.Tensor, dy: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.reshape(p, [p.shape[0], -1]) @ tf.reshape(dy, [-1, filters]), shape)

    images = operands.images(x)
    patches = operands.once((images, *axes, *strides), lambda: fused(windows, images, axis=3))
    if op.type == "Conv2D":
        return Node(output, (patches, operands.whole(w)), shape, HWNC, sizes)
    return Node(filter_gradient, (patches, operands.images(y)), shape, None, sizes, summed=True)


RULES = {
    name: convolution if name.startswith("Conv") else direct.direct for name in direct.ROLES if "Conv" in name
}
