"""Faster ways to compute the same formulas on a CPU. docs/kernels.md explains them.

Nothing here knows about layers. `accelerate` traces a function as it is written, gradients and all, and
swaps single operations for quicker ones, so an edit to a formula cannot leave a kernel behind.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf


@functools.cache
def usable() -> bool:
    """Whether the fast kernels load in this process, and can be trusted there."""
    try:
        import cnn_raw.kernels.lowering  # noqa: F401
    except (ImportError, OSError):
        return False
    with tf.init_scope():  # if XLA read its flags before `startup` set them, its maximum drops a NaN
        x = tf.constant([math.nan, 0.0] * 16)
        return bool(tf.reduce_all(tf.math.is_nan(tf.function(tf.maximum, jit_compile=True)(x, x[::-1]))))


def accelerate(function: Callable) -> Callable:
    """`function`, rewritten for the CPU. Call the result inside a `tf.function`, with nests of tensors.

    The first 4-D argument is the batch of images. Nothing changes without one, or where a shape is unknown.
    """

    def rewritten(*arguments: Any) -> Any:
        given = [a for a in tf.nest.flatten(arguments, expand_composites=True) if tf.is_tensor(a)]
        images = [a for a in given if a.shape.rank == 4]
        known = all(a.shape.is_fully_defined() for a in given)
        if tf.executing_eagerly() or not (known and images and images[0].shape[0]):
            return function(*arguments)
        from cnn_raw.kernels.emission import emit
        from cnn_raw.kernels.loops.operation import finish
        from cnn_raw.kernels.lowering import Lowering
        from cnn_raw.kernels.warm_up import reserve_huge_pages

        reserve_huge_pages()
        traced = tf.function(function, autograph=False).get_concrete_function(*arguments)
        if any(op.type.endswith(("If", "While", "Case", "Call")) for op in traced.graph.get_operations()):
            traced.add_to_graph()  # brings along the functions that those operations name
        lowering = Lowering(traced.graph, [*given, *traced.captured_inputs], images[0].shape[0])
        results = tf.nest.flatten(traced.structured_outputs, expand_composites=True)
        outputs = iter(traced.outputs)
        wanted = [lowering.whole(next(outputs)) for r in results if r is not None]
        values = iter(emit([*wanted, *lowering.effects]))
        finish()
        flat = [None if r is None else next(values) for r in results]
        return tf.nest.pack_sequence_as(traced.structured_outputs, flat, expand_composites=True)

    return rewritten
