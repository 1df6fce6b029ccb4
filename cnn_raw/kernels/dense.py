"""The rule for large matrix products: one share for each core."""

import tensorflow as tf

from cnn_raw.kernels.operands import Operands
from cnn_raw.kernels.plan import Node, chunk_sizes, replay

LARGE = 2**24  # multiplications


def matmul(op: tf.Operation, operands: Operands) -> Node | None:
    """Cuts the larger matrix between its rows, which copies nothing."""
    a, b = op.inputs
    turned = op.get_attr("transpose_a"), op.get_attr("transpose_b")
    rows, columns = op.outputs[0].shape
    if a.shape.num_elements() * columns < LARGE:
        return None

    def function(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
        def product(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
            return replay(op, a, b).outputs[0]

        def shares(x: tf.Tensor, axis: int) -> list[tf.Tensor]:
            return tf.split(x, chunk_sizes(x.shape[axis], x.shape[axis]), axis)

        if not turned[0] and rows >= columns and rows >= b.shape[0]:
            return tf.concat([product(part, b) for part in shares(a, 0)], 0)
        if turned[1]:
            return tf.concat([product(a, part) for part in shares(b, 0)], 1)
        if not turned[0]:
            return tf.add_n(list(map(product, shares(a, 1), shares(b, 0))))
        return product(a, b)

    return Node(function, (operands.whole(a), operands.whole(b)), (rows, columns))


RULES = {"MatMul": matmul}
