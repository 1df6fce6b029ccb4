"""Rules for elementwise operations, constants and broadcasts."""

import functools

import numpy as np
import tensorflow as tf

from cnn_raw.kernels.graph.nodes import Node, Plain
from cnn_raw.kernels.graph.plan import NoRule, Plan, replay, static_shape, static_value
from cnn_raw.kernels.loops.code import TYPES
from cnn_raw.kernels.loops.functions import ANY_TYPE, FUNCTIONS

# These have no loop, but can still run on each core's share of the batch.
OTHERS = (
    "Atan",
    "Cos",
    "Div",
    "FloorDiv",
    "FloorMod",
    "Sin",
    "Softsign",
    "SoftsignGrad",
    "Xdivy",
    "Xlogy",
)


def require_types(*tensors: tf.Tensor) -> None:
    for tensor in tensors:
        if tensor.dtype.name not in TYPES or 0 in tensor.shape:
            raise NoRule(f"the loops do not take {tensor.dtype.name}")


def elementwise(op: tf.Operation, plan: Plan) -> Node:
    inputs, dtype = [plan[x] for x in op.inputs], op.outputs[0].dtype.name
    if op.type == "BiasAdd" and op.get_attr("data_format") != b"NHWC":
        raise NoRule("its channels are not last")
    if all(node.shape == () for node in inputs):
        return Plain(tuple(inputs), (), dtype, function=lambda *xs: replay(op, *xs)[0])
    typed = all(x.dtype.name in TYPES and 0 not in x.shape for x in (*op.inputs, *op.outputs))
    if not typed or (op.type not in ANY_TYPE and inputs[0].dtype != "float32"):
        return in_tensorflow(op, plan)
    settings = (dtype,) if op.type == "Cast" else (op.get_attr("alpha"),) if "Leaky" in op.type else ()
    return plan.formula(op.type, *inputs, dtype=dtype, settings=settings)


def in_tensorflow(op: tf.Operation, plan: Plan) -> Node:
    inputs, shape = [plan.exact(x) for x in op.inputs], static_shape(op.outputs[0])
    if not plan.by_image(shape, *inputs):
        raise NoRule("it has no loop")
    return plan.on_shares(op, [plan.beside(node, shape) for node in inputs])


def power(op: tf.Operation, plan: Plan) -> Node:
    """Small whole powers are products."""
    x, exponent = op.inputs
    if x.dtype == tf.float32 and exponent.shape.rank == 0 and plan[x].chunked:
        try:
            times = static_value(exponent)
        except NoRule:
            times = None
        if times in (1, 2, 3, 4):
            return functools.reduce(functools.partial(plan.formula, "Mul"), [plan[x]] * int(times))
    return in_tensorflow(op, plan)


def constant(op: tf.Operation, plan: Plan) -> Node:
    y = op.outputs[0]
    require_types(y)
    if op.type != "Const":
        return plan.literal(int(op.type == "OnesLike"), y.dtype.name)
    value = np.asarray(tf.get_static_value(y))
    if value.tobytes() != value.flat[0].tobytes() * value.size or value.ndim == 1:
        raise NoRule("it is not one number")
    return plan.literal(value.flat[0].item(), y.dtype.name)


def shapes(op: tf.Operation, plan: Plan) -> list[Node]:
    """Known shapes are constants, so no tensor is computed for its shape alone."""
    measure = {"Size": tf.TensorShape.num_elements, "Rank": len}.get(op.type, list)
    return [plan.constant(np.array(measure(x.shape), op.outputs[0].dtype.name)) for x in op.inputs]


def broadcast(op: tf.Operation, plan: Plan) -> Node:
    """Leaves the value small. Whatever reads it broadcasts it."""
    x, y = op.inputs[op.type == "Fill"], op.outputs[0]
    require_types(x, y)
    if op.type == "Tile" and any(
        before not in (1, after) for before, after in zip(x.shape, y.shape, strict=True)
    ):
        raise NoRule("it repeats an axis that is longer than 1")
    return plan[x]


RULES = {
    **dict.fromkeys(FUNCTIONS.keys() - {"Identity"}, elementwise),
    **dict.fromkeys(OTHERS, in_tensorflow),
    "Pow": power,
    **dict.fromkeys(("Const", "ZerosLike", "OnesLike"), constant),
    **dict.fromkeys(("Shape", "ShapeN", "Size", "Rank"), shapes),
    **dict.fromkeys(("BroadcastTo", "Tile", "Fill"), broadcast),
}
