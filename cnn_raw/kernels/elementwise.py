"""Rules for elementwise operations and broadcasts: the steps that XLA fuses."""

import math

import numpy as np
import tensorflow as tf

from cnn_raw.kernels.operands import Operands
from cnn_raw.kernels.plan import Node, fused, replay

BROADCASTING = (
    "Abs", "Add", "AddV2", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Cast", "Ceil", "Cos", "Div", "DivNoNan",
    "Elu", "Equal", "Erf", "Exp", "Expm1", "Floor", "Greater", "GreaterEqual", "IsFinite", "LeakyRelu",
    "LeftShift", "Less", "LessEqual", "Log", "Log1p", "LogicalAnd", "LogicalNot", "LogicalOr", "Maximum",
    "Minimum", "Mul", "Neg", "NotEqual", "Pow", "RealDiv", "Reciprocal", "Relu", "Relu6", "RightShift",
    "Round", "Rsqrt", "SelectV2", "Selu", "Sigmoid", "Sign", "Sin", "Softplus", "Sqrt", "Square",
    "SquaredDifference", "Sub", "Tanh",
)  # fmt: skip
SAME_SHAPE = (
    "AddN", "EluGrad", "LeakyReluGrad", "Relu6Grad", "ReluGrad", "RsqrtGrad", "SeluGrad", "SigmoidGrad",
    "SoftplusGrad", "SqrtGrad", "TanhGrad",
)  # fmt: skip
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


RULES = {
    **dict.fromkeys(BROADCASTING + SAME_SHAPE, elementwise),
    **dict.fromkeys(("Identity", "StopGradient", "Reshape"), unchanged),
    **dict.fromkeys(("BroadcastTo", "Tile"), broadcast),
}
