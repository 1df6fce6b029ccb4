"""Rules for matrix products: along the channels of images, or of two large matrices."""

import tensorflow as tf

from cnn_raw.kernels.graph.nodes import Form, Kernel, Node, Plain, Shape
from cnn_raw.kernels.graph.plan import NoRule, Plan, held_as, replay, static_shape
from cnn_raw.kernels.graph.schedule import core_shares
from cnn_raw.kernels.loops.windows import pointwise, pointwise_filter_gradient

LARGE = 2**24  # multiplications, which are worth sharing between cores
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
    if op.type == "MatMul":
        return shared_between_cores(op, plan)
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


def shared_between_cores(op: tf.Operation, plan: Plan) -> Node:
    """Cuts the larger matrix between its rows, which copies nothing."""
    (a, b), (rows, columns), (a_turned, b_turned) = op.inputs, op.outputs[0].shape, turned(op)
    if a.shape.num_elements() * columns < LARGE:
        raise NoRule("it is small")

    def function(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
        def product(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
            return replay(op, a, b)[0]

        def shares(x: tf.Tensor, axis: int) -> list[tf.Tensor]:
            return tf.split(x, core_shares(x.shape[axis]), axis)

        if not a_turned and rows >= columns and rows >= b.shape[0]:
            return tf.concat([product(part, b) for part in shares(a, 0)], 0)
        if b_turned:
            return tf.concat([product(a, part) for part in shares(b, 0)], 1)
        if not a_turned:
            return tf.add_n(list(map(product, shares(a, 1), shares(b, 0))))
        return product(a, b)

    return Plain((plan.whole(a), plan.whole(b)), (rows, columns), held_as(a), function=function)


RULES = dict.fromkeys(("MatMul", "BatchMatMulV2"), matmul)
