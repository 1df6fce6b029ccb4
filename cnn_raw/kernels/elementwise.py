"""Rules for elementwise operations, broadcasts and reductions: the steps that XLA fuses."""

import functools
import math

import numpy as np
import tensorflow as tf

from cnn_raw.kernels.operands import Operands, literal, static_shape
from cnn_raw.kernels.plan import HWNC, NHWC, Node, fused, replay

BROADCASTING = """Abs Add AddV2 BitwiseAnd BitwiseOr BitwiseXor Cast Ceil Cos Div DivNoNan Elu Equal Erf Exp
    Expm1 Floor Greater GreaterEqual IsFinite LeakyRelu LeftShift Less LessEqual Log Log1p LogicalAnd
    LogicalNot LogicalOr Maximum Minimum Mul Neg NotEqual Pow RealDiv Reciprocal Relu Relu6 RightShift Round
    Rsqrt SelectV2 Selu Sigmoid Sign Sin Softplus Sqrt Square SquaredDifference Sub Tanh""".split()
SAME_SHAPE = """AddN EluGrad LeakyReluGrad Relu6Grad ReluGrad RsqrtGrad SeluGrad SigmoidGrad SoftplusGrad
    SqrtGrad TanhGrad""".split()
LARGE = 2**15  # below this many elements, a call of XLA costs more than fusing saves


def elementwise(op: tf.Operation, operands: Operands) -> Node | None:
    inputs = [operands[tensor] for tensor in op.inputs]
    shape = np.broadcast_shapes(*(node.shape or () for node in inputs))

    def function(*xs: tf.Tensor) -> tf.Tensor:
        if op.type in SAME_SHAPE and len({tuple(x.shape) for x in xs}) > 1:
            common = np.broadcast_shapes(*(tuple(x.shape) for x in xs))
            xs = tuple(tf.broadcast_to(x, common) for x in xs)
        return replay(op, *xs).outputs[0]

    if operands.holds_images(shape):
        return fused(function, *map(operands.beside_images, inputs), shape=shape)
    large = math.prod(shape) >= LARGE and op.outputs[0].dtype.is_floating
    return Node(function, tuple(map(operands.joined, inputs)), shape, group=shape if large else None)


def unchanged(op: tf.Operation, operands: Operands) -> Node | None:
    same = op.inputs[0].shape == op.outputs[0].shape and op.outputs[0].dtype != tf.resource
    return operands[op.inputs[0]] if same else None


def broadcast(op: tf.Operation, operands: Operands) -> Node | None:
    """Leaves the value small. Whatever reads it broadcasts it."""
    before, after = op.inputs[0].shape, op.outputs[0].shape
    stretches = before.rank == after.rank and all(b in (1, a) for b, a in zip(before, after, strict=True))
    return operands[op.inputs[0]] if stretches else None


def shape_of(op: tf.Operation, operands: Operands) -> Node | None:
    return literal(np.array(op.inputs[0].shape, op.outputs[0].dtype.as_numpy_dtype))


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
        return within_images(op, operands.images(x), axes, operands)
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
    node = operands.images(x)
    return operands.once((node, "sums"), lambda: fused(sum_chunk, node, axis=None, summed=True))


def sum_chunk(x: tf.Tensor) -> tf.Tensor:
    """Adds long rows first, which XLA vectorizes."""
    height, width, images, channels = x.shape
    rows = tf.reduce_sum(tf.reshape(x, [height, width * images * channels]), 0)
    return tf.reduce_sum(tf.reshape(rows, [width * images, channels]), 0)


def within_images(op: tf.Operation, x: Node, axes: list[int], operands: Operands) -> Node:
    """A reduction that keeps the batch, such as a global pool."""
    shape = tuple(op.outputs[0].shape)
    reduce = getattr(tf, f"reduce_{op.type.lower()}")
    turned = [axis - 1 if axis < 3 else axis for axis in axes]
    kept = fused(functools.partial(reduce, axis=turned, keepdims=True), x, axis=HWNC)
    rows = fused(
        lambda y: tf.reshape(tf.transpose(y, [2, 0, 1, 3]), (-1, *shape[1:])), kept, axis=NHWC, shape=shape
    )
    return operands.joined(rows)


RULES = {
    **dict.fromkeys(BROADCASTING + SAME_SHAPE, elementwise),
    **dict.fromkeys(("Identity", "StopGradient", "Reshape"), unchanged),
    **dict.fromkeys(("BroadcastTo", "Tile"), broadcast),
    **dict.fromkeys(("Sum", "Mean", "Max", "Min"), reduction),
    "Shape": shape_of,
}
