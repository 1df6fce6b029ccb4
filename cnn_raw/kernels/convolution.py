"""The rule that picks a way to convolve, from shapes alone, for a convolution and its two gradients."""

import functools
import math

import tensorflow as tf

from cnn_raw.kernels import direct
from cnn_raw.kernels.operands import Operands
from cnn_raw.kernels.plan import HWNC, Node, chunk_sizes, fused
from cnn_raw.kernels.winograd import MOST_POINTS, Axis, Winograd

CHUNK = 2**19  # elements that a chunk's largest tensors hold together
FEW = 4  # input channels, up to which patches beat transforms
WIDE = 2
PATCH = 2**19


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
    if strides == [1, 1] and saves_work(Winograd(*axes), *w.shape[2:]):
        return by_winograd(op, operands, Winograd(*axes), x, w, y)
    return direct.direct(op, operands)


def saves_work(method: Winograd, channels: int, filters: int) -> bool:
    """Compares multiplications, with those of the transforms, against the direct sum's."""
    rows, columns = method
    transform = rows.outputs * columns.length * (columns.outputs + rows.length)
    work = 3 * rows.length * columns.length * channels * filters + 2 * transform * (channels + filters)
    direct = 3 * rows.outputs * columns.outputs * rows.taps * columns.taps * channels * filters
    return max(rows.taps, columns.taps) <= 5 and work < 1.5 * direct and rows.taps * columns.taps > 1


def by_winograd(
    op: tf.Operation, operands: Operands, method: Winograd, x: tf.Tensor, w: tf.Tensor, y: tf.Tensor
) -> Node:
    """Each of x, w and dy is transformed once, for the output and both gradients."""
    (rows, columns), (channels, filters) = method, w.shape[2:]
    # A chunk should stay in the cache, yet outweigh the transformed filter that each chunk reads.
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
    """One matrix product with the windows of x, for a first layer."""
    (rows, columns), (down, across), shape = axes, strides, tuple(op.outputs[0].shape)
    filters = w.shape[3]
    sizes = chunk_sizes(operands.batch, PATCH / math.prod(y.shape[1:]))

    def windows(x: tf.Tensor) -> tf.Tensor:
        edges = [(axis.before, axis.taps) for axis in axes]
        x = tf.pad(tf.transpose(x, [3, 0, 1, 2]), [(0, 0), *edges, (0, 0)])  # [C, H, W, N]
        moved = [
            x[:, u : u + down * rows.outputs : down, v : v + across * columns.outputs : across]
            for u in range(rows.taps)
            for v in range(columns.taps)
        ]
        return tf.concat(moved, 0)  # [taps * C, H', W', N]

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
