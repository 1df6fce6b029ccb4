"""The rule for matrix products along the channels of images. Those of dense layers are TensorFlow's."""

import tensorflow as tf

from cnn_raw.kernels.graph.nodes import Form, Kernel, Node, Plain, Shape
from cnn_raw.kernels.graph.plan import NoRule, Plan, held_as, static_shape
from cnn_raw.kernels.loops.windows import pointwise, pointwise_filter_gradient

PIXELS = 256  # that share one read of the weights


def turned(op: tf.Operation) -> tuple[bool, ...]:
    return tuple(
        map(op.get_attr, ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y"))
    )


def fewest_images(shape: Shape, plan: Plan) -> float:
    return PIXELS * plan.batch / tf.TensorShape(shape[:-1]).num_elements()


def along_channels(x: Node, other: Node, shape: Shape, plan: Plan) -> Node:
    """x @ other for weights, or the weights' gradient if `other` is the output's."""
    loops, form = (pointwise_filter_gradient, Form.SUMMED) if other.chunked else (pointwise, Form.CHUNKS)
    return Kernel(
        (x, other), shape, "float32", form, loops=loops, settings=None, fewest=fewest_images(x.shape, plan)
    )


def matmul(op: tf.Operation, plan: Plan) -> Node:
    (a, b), shape = op.inputs, static_shape(op.outputs[0])
    by_pixel = a.shape[:-1].num_elements() > plan.batch and plan.by_image(static_shape(a), plan[a], plan[b])
    if by_pixel and held_as(a) == "float32" and b.shape.rank == 2:
        if not turned(op)[0]:
            w = plan.whole(b)
            w = Plain((w,), w.shape[::-1], w.dtype, function=tf.transpose) if turned(op)[1] else w
            return along_channels(plan.chunks(a), w, shape, plan)
        if a.shape.rank == 2 and not turned(op)[1]:
            return along_channels(plan.chunks(a), plan.chunks(b), shape, plan)
    if not (a.shape.rank == b.shape.rank > 2 and a.shape[0] == b.shape[0]):
        raise NoRule("its first axis is not the batch")
    return plan.on_shares(op, [plan.chunks(a), plan.chunks(b)])


def summed_over_images(op: tf.Operation, axes: set[int], plan: Plan) -> Node | None:
    """The sum of op's result, if that is the weights' gradient in images @ weights: a matrix for each row."""
    if op.type != "BatchMatMulV2" or turned(op) != (True, False):
        return None
    a, b = op.inputs
    if axes != set(range(a.shape.rank - 2)) or not a.shape.is_fully_defined() or a.shape[:-1] != b.shape[:-1]:
        return None
    return along_channels(plan.chunks(a), plan.chunks(b), (a.shape[-1], b.shape[-1]), plan)


RULES = dict.fromkeys(("MatMul", "BatchMatMulV2"), matmul)
