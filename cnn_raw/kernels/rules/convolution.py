"""The rule that picks a way to convolve, without timing anything, for a convolution and its two gradients."""

import itertools
import math
from collections.abc import Callable

import tensorflow as tf

from cnn_raw.kernels.graph.nodes import Form, Kernel, Node, Plain, Shape
from cnn_raw.kernels.graph.plan import NoRule, Plan, held_as, replay, static_shape
from cnn_raw.kernels.graph.schedule import core_shares
from cnn_raw.kernels.loops import windows, winograd
from cnn_raw.kernels.loops.arrays import padded
from cnn_raw.kernels.loops.transforms import MOST_POINTS
from cnn_raw.kernels.loops.windows import Sliding
from cnn_raw.kernels.loops.winograd import Tiling, count_tiles
from cnn_raw.kernels.rules.products import along_channels, fewest_images

FEW = 4  # input channels, up to which no transform pays
BLOCK = 32  # tiles that share one transform of the filter. Twice as many, where even these overflow the cache
TRANSFORM, FILTER = 12, 8  # what a point of an image and of a filter cost to transform, in multiplications
LARGEST = 16  # side of a filter whose loops are written out, or area of a stride


def zeros_before(op: tf.Operation, x: Shape, window: Shape, y: Shape) -> tuple[int, ...]:
    """The padding above and to the left. Shapes that do not fit are left for TensorFlow to report."""
    if op.get_attr("data_format") != b"NHWC":
        raise NoRule("its channels are not last")
    padding, before = op.get_attr("padding"), []
    for k, (taps, stride) in enumerate(zip(window, op.get_attr("strides")[1:3], strict=True), 1):
        zeros = [0, 0]
        if padding == b"EXPLICIT":
            zeros = op.get_attr("explicit_paddings")[2 * k : 2 * k + 2]
        elif padding == b"SAME":
            missing = max((math.ceil(x[k] / stride) - 1) * stride + taps - x[k], 0)
            zeros = [missing // 2, missing - missing // 2]
        if x[0] != y[0] or y[k] != (x[k] + sum(zeros) - taps) // stride + 1:
            raise NoRule("its shapes do not fit")
        before.append(zeros[0])
    return tuple(before)


def convolution(op: tf.Operation, plan: Plan) -> Node:
    (a, b, *rest), result = op.inputs, op.outputs[0]
    for_input, for_filter = op.type.endswith("Input"), op.type.endswith("Filter")
    x, w, y = (result, b, *rest) if for_input else (a, result, *rest) if for_filter else (a, b, result)
    shape, strides = static_shape(result), tuple(op.get_attr("strides")[1:3])
    (high, wide, *depths), channels, filters = w.shape, x.shape[-1], y.shape[-1]
    dense = depths == [channels, filters] and "Depthwise" not in op.type
    depthwise = channels == filters == math.prod(depths) and not dense
    looped = dense or depthwise
    if not looped or held_as(x) != "float32" or set(op.get_attr("dilations")) != {1} or x.shape.rank != 4:
        return in_tensorflow(op, plan)
    if (depthwise and wide > LARGEST) or (for_input and math.prod(strides) > LARGEST):
        return in_tensorflow(op, plan)
    sliding = Sliding(strides, zeros_before(op, static_shape(x), (high, wide), static_shape(y)))

    taps: Shape = (high, wide, 1 if depthwise else channels, filters)
    images, other = (
        plan.chunks(y if for_input else x),
        plan.chunks(y) if for_filter else plan.reshaped(plan.whole(w), taps),
    )
    if for_input:  # dx is dy convolved with the filter turned round
        order = (0, 1, 2, 3) if depthwise else (0, 1, 3, 2)
        taps = tuple(taps[k] for k in order)
        other = Plain(
            (other,), taps, "float32", function=lambda w: tf.transpose(tf.reverse(w, [0, 1]), order)
        )
        sliding = Sliding(strides, (high - 1 - sliding.before[0], wide - 1 - sliding.before[1]))
    if dense and (high, wide, *strides) == (1, 1, 1, 1) and x.shape[:3] == y.shape[:3]:
        return along_channels(images, other, shape, plan)

    method: Sliding | Tiling = sliding
    outputs = static_shape(x if for_input else y)
    fewest = 1.0 if depthwise else fewest_images(static_shape(y), plan)
    loops: Callable = windows.windows_filter_gradient if for_filter else windows.windows
    if for_input and strides != (1, 1):
        loops = windows.strided_input_gradient
    elif depthwise:
        loops = windows.depthwise_filter_gradient if for_filter else windows.depthwise
    elif isinstance(method := cheapest(max(core_shares(outputs[0])), outputs[1:3], taps, sliding), Tiling):
        loops = winograd.winograd_filter_gradient if for_filter else winograd.winograd
        fewest = method.block * plan.batch / (outputs[0] * count_tiles(outputs[1:3], method.tile))
    form = Form.SUMMED if for_filter else Form.CHUNKS
    node = Kernel(
        (images, other),
        taps if for_filter else shape,
        "float32",
        form,
        loops=loops,
        settings=method,
        fewest=fewest,
    )
    return plan.reshaped(node, shape)


def cheapest(images: int, sides: Shape, w: Shape, sliding: Sliding) -> Sliding | Tiling:
    """Counts each method's multiplications, for images whose outputs have these sides."""
    channels, filters = w[2], padded(w[3])
    block = BLOCK if min(channels, filters) < 64 else 2 * BLOCK
    work: dict[Sliding | Tiling, float] = {sliding: images * math.prod((*sides, *w[:2])) * channels * filters}
    if sliding.strides == (1, 1) and min(w[:2]) > 1 and channels > FEW:
        for tile in itertools.product(*(range(2, MOST_POINTS - taps + 2) for taps in w[:2])):
            tiles = images * count_tiles(sides, tile)
            points = math.prod(m + taps - 1 for m, taps in zip(tile, w, strict=False))
            products = (tiles + FILTER * math.ceil(tiles / block)) * channels * filters
            transforms = TRANSFORM * tiles * (padded(channels) + filters)
            work[Tiling(tile, sliding.before, block)] = points * (products + transforms)
    return min(work, key=work.__getitem__)


def in_tensorflow(op: tf.Operation, plan: Plan) -> Node:
    """Dilated and grouped convolutions, and other types than float32, run on each core's share."""
    (a, b, *rest), shape = op.inputs, static_shape(op.outputs[0])
    if op.get_attr("data_format") != b"NHWC":
        raise NoRule("its channels are not last")
    if not op.type.endswith("Input"):
        inputs = plan.chunks(a), plan.whole(b), *map(plan.chunks, rest)
        return plan.on_shares(op, inputs, Form.SUMMED if rest else Form.CHUNKS)
    if shape[0] != rest[0].shape[0]:
        raise NoRule("its shapes do not fit")

    def function(w: tf.Tensor, dy: tf.Tensor) -> tf.Tensor:
        return replay(op, tf.constant([dy.shape[0], *shape[1:]]), w, dy)[0]

    return Plain((plan.whole(b), plan.chunks(rest[0])), shape, held_as(b), Form.CHUNKS, function=function)


RULES = {
    name + part: convolution
    for name in ("Conv2D", "DepthwiseConv2dNative")
    for part in ("", "BackpropInput", "BackpropFilter")
}
