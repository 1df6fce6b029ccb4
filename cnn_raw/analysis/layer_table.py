"""A model's layers, with their shapes, parameters and arithmetic."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf

from cnn_raw import nn
from cnn_raw.engine.probe import trace_layers


class LayerRow(NamedTuple):
    """A block's row counts only what the block adds to the layers inside it."""

    name: str
    shape: str
    parameters: int
    flops: int


@dataclass(frozen=True)
class LayerTable:
    rows: list[LayerRow]  # the input, then each layer in the order of its call
    parameters: int
    trainable: int
    flops: int

    def cells(self) -> list[tuple[str, ...]]:
        """A header, the rows and their total, as text."""
        rows = [*self.rows, LayerRow("total", "", self.parameters, self.flops)]
        body = [(name, shape, *(f"{n:,}" if n else "" for n in counts)) for name, shape, *counts in rows]
        return [("layer", "output", "parameters", "FLOPs"), *body]


def flops_of(op: tf.Operation) -> int:
    """2 for each multiply-add of a convolution or matrix product. Elementwise work is small, and left out."""
    shapes = [tensor.shape for tensor in op.inputs]
    if op.type == "Conv2D":
        return 2 * math.prod(op.outputs[0].shape) * math.prod(shapes[1][:3])
    if op.type == "DepthwiseConv2dNative":
        return 2 * math.prod(op.outputs[0].shape) * math.prod(shapes[1][:2])
    if op.type == "Conv2DBackpropInput":  # a transposed convolution
        return 2 * math.prod(shapes[2]) * math.prod(shapes[1][:3])
    if "MatMul" in op.type:
        transposed = op.get_attr("adj_x" if "Batch" in op.type else "transpose_a")
        return 2 * math.prod(op.outputs[0].shape) * shapes[0][-2 if transposed else -1]
    if op.type == "Einsum":
        terms = op.get_attr("equation").decode().split("->")[0].split(",")
        sizes: dict[str | int, int] = {}
        for term, shape in zip(terms, shapes, strict=True):
            before, _, after = term.partition("...")
            rest = range(len(shape) - len(before) - len(after), 0, -1)  # broadcast axes line up at their end
            sizes.update(zip([*before, *rest, *after], shape, strict=True))
        return 2 * math.prod(sizes.values())
    return 0


def behind(tensors: object, through: Callable[[tf.Tensor], bool] = tf.is_tensor) -> set[tf.Operation]:
    """Every operation that the tensors depend on, by way of tensors that `through` accepts."""
    found, waiting = set(), tf.nest.flatten(tensors)
    while waiting:
        if through(tensor := waiting.pop()) and tensor.op not in found:
            found.add(tensor.op)
            waiting += tensor.op.inputs
    return found


def tabulate_layers(model: nn.Layer, shape: tuple[int, ...]) -> LayerTable:
    """Reads the graph of one image's inference, so that a user's own layer is counted like any other."""
    rows, counted_ops, counted_variables = [], set[tf.Operation](), set[int]()

    def add_row(name: str, layer: nn.Layer, output: tf.Tensor) -> None:
        ops = behind(output) - counted_ops
        variables = [v for v in layer.variables if id(v) not in counted_variables]
        counted_ops.update(ops)
        counted_variables.update(map(id, variables))
        sides = ", ".join(" x ".join(map(str, y.shape[1:])) for y in tf.nest.flatten(output))
        rows.append(
            LayerRow(name, sides, sum(math.prod(v.shape) for v in variables), sum(map(flops_of, ops)))
        )

    def trace(x: tf.Tensor) -> None:
        add_row("input", nn.Layer(), x)
        logits, calls = trace_layers(model, x, training=False)
        for call in calls:
            add_row(call.name, call.layer, call.output)
        add_row(type(model).__name__, model, logits)

    tf.function(trace, autograph=False).get_concrete_function(tf.TensorSpec((1, *shape)))
    if not (rows[-1].parameters or rows[-1].flops):  # the model only passes values from layer to layer
        rows.pop()
    trainable = sum(math.prod(v.shape) for v in model.trainable_variables)
    return LayerTable(rows, sum(row.parameters for row in rows), trainable, sum(row.flops for row in rows))
