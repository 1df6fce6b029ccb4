"""Reads a traced graph one operation at a time, and plans each by its rule or else as it stands."""

import functools
import operator
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from cnn_raw.kernels import convolution, dense, elementwise, pooling, reductions
from cnn_raw.kernels.operands import Operands, literal, static_shape
from cnn_raw.kernels.plan import Node, replay

RULES = convolution.RULES | dense.RULES | elementwise.RULES | pooling.RULES | reductions.RULES


def has_effect(op: tf.Operation) -> bool:
    return op.op_def.is_stateful and op.type != "ReadVariableOp"


class Lowering(Operands):
    """The plan of `graph` with `arguments` for inputs. `effects` holds what it does besides its results."""

    def __init__(self, graph: tf.Graph, arguments: Sequence[tf.Tensor], batch: int) -> None:
        super().__init__(batch)
        self.replayed: dict[tf.Operation, Node] = {}
        for placeholder, value in zip(graph.inputs, arguments, strict=True):
            given = functools.partial(lambda value: value, value)
            self.nodes[placeholder.name] = Node(given, shape=static_shape(placeholder))
        for op in graph.get_operations():
            if op.type not in ("Placeholder", "NoOp"):
                for tensor, node in zip(op.outputs, self.by_rule(op) or self.as_it_stands(op), strict=True):
                    self.nodes[tensor.name] = node
        self.effects = [node for op, node in self.replayed.items() if has_effect(op)]

    def by_rule(self, op: tf.Operation) -> list[Node] | None:
        shapes = map(static_shape, (*op.inputs, *op.outputs))
        if any(shape is None or (len(shape) > 1 and 0 in shape) for shape in shapes):
            return None
        if op.type == "Const" and op.outputs[0].shape.rank == 0 and op.outputs[0].dtype != tf.string:
            return [literal(np.asarray(tf.get_static_value(op.outputs[0])))]
        if op.type in ("Shape", "ShapeN"):
            return [literal(np.array(x.shape, op.outputs[0].dtype.as_numpy_dtype)) for x in op.inputs]
        node = RULES[op.type](op, self) if op.type in RULES else None
        return [node] if node else None

    def as_it_stands(self, op: tf.Operation) -> list[Node]:
        def function(*inputs: tf.Tensor) -> list[tf.Tensor]:
            outputs = replay(op, *inputs).outputs
            for new, old in zip(outputs, op.outputs, strict=True):
                new.set_shape(old.shape)
            return outputs

        after = tuple(self.replayed[earlier] for earlier in op.control_inputs if earlier in self.replayed)
        node = self.replayed[op] = Node(function, tuple(map(self.whole, op.inputs)), after=after)
        return [Node(operator.itemgetter(k), (node,), static_shape(y)) for k, y in enumerate(op.outputs)]
