"""TensorFlow's own image operations, run on chunks side by side."""

import math

import tensorflow as tf

from cnn_raw.kernels.operands import Operands
from cnn_raw.kernels.plan import CHUNK, Node, chunk_sizes, replay

# What each input is: images, a filter or its shape (whole), or the shape of the resulting images.
ROLES = {
    "Conv2D": ("images", "whole"),
    "Conv2DBackpropInput": ("shape", "whole", "images"),
    "Conv2DBackpropFilter": ("images", "whole", "images"),
    "DepthwiseConv2dNative": ("images", "whole"),
    "DepthwiseConv2dNativeBackpropInput": ("shape", "whole", "images"),
    "DepthwiseConv2dNativeBackpropFilter": ("images", "whole", "images"),
    "MaxPool": ("images",),
    "MaxPoolGrad": ("images", "images", "images"),
    "AvgPool": ("images",),
    "AvgPoolGrad": ("shape", "images"),
}


def on_batch(op: tf.Operation, operands: Operands) -> bool:
    """Whether the operation takes the batch, as NHWC."""
    images = [x for x, role in zip(op.inputs, ROLES[op.type], strict=True) if role == "images"]
    return op.get_attr("data_format") == b"NHWC" and all(x.shape[0] == operands.batch for x in images)


def direct(op: tf.Operation, operands: Operands) -> Node | None:
    if not on_batch(op, operands):
        return None
    roles, shape = ROLES[op.type], tuple(op.outputs[0].shape)
    pairs = list(zip(op.inputs, roles, strict=True))
    inputs = tuple(operands.images(x) if role == "images" else operands.whole(x) for x, role in pairs)
    summed = op.type.endswith("Filter")
    shapes = [x.shape for x, role in pairs if role == "images"] + ([] if summed else [shape])
    sizes = chunk_sizes(operands.batch, CHUNK / sum(math.prod(s[1:]) for s in shapes))

    def function(*xs: tf.Tensor) -> tf.Tensor:
        if roles[0] == "shape":
            xs = (tf.constant([xs[-1].shape[0], *shape[1:]]), *xs[1:])
        y = replay(op, *xs).outputs[0]
        y.set_shape(shape if summed else (xs[roles.index("images")].shape[0], *shape[1:]))
        return y

    return Node(function, inputs, shape, not summed, sizes)
