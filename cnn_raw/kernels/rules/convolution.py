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
OUTPUT, INPUT, WEIGHTS = range(3)  # what an operation computes: the output, or one of the two gradients
WINDOWS = windows.windows, windows.windows_input_gradient, windows.windows_filter_gradient
DEPTHWISE = windows.depthwise, windows.windows_input_gradient, windows.depthwise_filter_gradient
WINOGRAD: tuple[Callable, ...] = (
    winograd.winograd,
    winograd.winograd_input_gradient,
    winograd.winograd_filter_gradient,
)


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
    part = INPUT if op.type.endswith("Input") else WEIGHTS if op.type.endswith("Filter") else OUTPUT
    x, w, y = map(
        static_shape, {OUTPUT: (a, b, result), INPUT: (result, b, *rest), WEIGHTS: (a, result, *rest)}[part]
    )
    window, strides = w[:2], tuple(op.get_attr("strides")[1:3])
    dense = w[2:] == (x[-1], y[-1]) and "Depthwise" not in op.type
    depthwise = x[-1] == y[-1] == math.prod(w[2:]) and max(window) <= LARGEST and not dense
    plain = held_as(result) != "float32" or set(op.get_attr("dilations")) != {1} or len(x) != 4
    if plain or not (dense or depthwise) or (part == INPUT and math.prod(strides) > LARGEST):
        return in_tensorflow(op, plan)
    sliding = Sliding(strides, zeros_before(op, x, window, y))

    taps, shape = (*window, 1, y[-1]) if depthwise else w, static_shape(result)
    images = plan.chunks(rest[0] if part == INPUT else a)
    other = plan.chunks(rest[0]) if part == WEIGHTS else plan.reshaped(plan.whole(b), taps)
    if part == INPUT and dense:  # vectors run along the channels of what is computed
        taps = (*window, y[-1], x[-1])
        other = Plain((other,), taps, "float32", function=tf.linalg.matrix_transpose)
    if dense and (*window, *strides) == (1, 1, 1, 1) and x[:3] == y[:3]:
        return along_channels(images, other, shape, plan)

    count, *sides = (x if part == INPUT else y)[:3]
    method = sliding if depthwise else cheapest(max(core_shares(count)), tuple(sides), taps, sliding)
    if isinstance(method, Tiling):
        loops, fewest = WINOGRAD[part], method.block * plan.batch / (count * count_tiles(sides, method.tile))
    else:
        loops, fewest = (DEPTHWISE[part], 1) if depthwise else (WINDOWS[part], fewest_images(y, plan))
    written, form = (taps, Form.SUMMED) if part == WEIGHTS else (shape, Form.CHUNKS)
    kernel = Kernel((images, other), written, "float32", form, loops=loops, settings=method, fewest=fewest)
    return plan.reshaped(kernel, shape)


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
