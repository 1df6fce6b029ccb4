"""The rule that picks a way to convolve, without timing anything, for a convolution and its two gradients."""

import itertools
import math
from collections.abc import Callable

import tensorflow as tf

from cnn_raw.kernels import direct
from cnn_raw.kernels.loops.arrays import padded
from cnn_raw.kernels.loops.operation import AVAILABLE, run
from cnn_raw.kernels.loops.transforms import MOST_POINTS
from cnn_raw.kernels.loops.windows import Sliding, windows, windows_filter_gradient
from cnn_raw.kernels.loops.winograd import Tiling, count_tiles, winograd, winograd_filter_gradient
from cnn_raw.kernels.operands import Operands
from cnn_raw.kernels.plan import CHUNK, Node, chunk_sizes

FEW = 4  # input channels, up to which no transform pays
BLOCK = 32  # tiles that share one transform of the filter
TRANSFORM, FILTER = 12, 8  # what a point of an image and of a filter cost to transform, in multiplications
LOOPS: dict[type, tuple[Callable, Callable]] = {
    Sliding: (windows, windows_filter_gradient),
    Tiling: (winograd, winograd_filter_gradient),
}


def convolution(op: tf.Operation, operands: Operands) -> Node | None:
    a, b, *rest = op.inputs
    x, w, y = {
        "Conv2D": (a, b, op.outputs[0]),
        "Conv2DBackpropInput": (op.outputs[0], b, *rest),
        "Conv2DBackpropFilter": (a, op.outputs[0], *rest),
    }[op.type]
    if not (AVAILABLE and direct.on_batch(op, operands) and (sliding := how_it_slides(op, x, w, y))):
        return direct.direct(op, operands)
    # The three passes share their chunks, which hold a block of tiles even where that overflows the cache.
    fewest = BLOCK / count_tiles(y.shape[1:3], (MOST_POINTS - 2,) * 2) if w.shape[2] > FEW else 0
    sizes = chunk_sizes(
        operands.batch, max(CHUNK / (math.prod(x.shape[1:]) + math.prod(y.shape[1:])), fewest)
    )

    shape, for_filter = tuple(op.outputs[0].shape), op.type == "Conv2DBackpropFilter"
    if op.type == "Conv2DBackpropInput":  # dx is dy convolved with the filter turned round
        turned = Node(lambda w: tf.transpose(tf.reverse(w, [0, 1]), [0, 1, 3, 2]), (operands.whole(w),))
        inputs = operands.images(y), turned
        (high, wide, channels, filters), (top, left) = w.shape, sliding.before
        sliding = Sliding((1, 1), (high - 1 - top, wide - 1 - left))
        method = cheapest(max(sizes), x.shape[1:3], (high, wide, filters, channels), sliding)
    else:
        inputs = operands.images(x), operands.images(y) if for_filter else operands.whole(w)
        method = cheapest(max(sizes), y.shape[1:3], w.shape, sliding)

    def function(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
        result = shape if for_filter else (a.shape[0], *shape[1:])
        return run(LOOPS[type(method)][for_filter], method, a, b, result)

    return Node(function, inputs, shape, not for_filter, sizes)


def how_it_slides(op: tf.Operation, x: tf.Tensor, w: tf.Tensor, y: tf.Tensor) -> Sliding | None:
    """None for what the loops cannot do. That includes shapes that do not fit, which TensorFlow reports."""
    strides, padding, before = tuple(op.get_attr("strides")[1:3]), op.get_attr("padding"), []
    if set(op.get_attr("dilations")) != {1} or padding == b"EXPLICIT" or x.dtype != tf.float32:
        return None
    if (x.shape[3], y.shape[3]) != tuple(w.shape[2:]) or (op.type.endswith("Input") and strides != (1, 1)):
        return None
    for inputs, outputs, taps, stride in zip(x.shape[1:3], y.shape[1:3], w.shape[:2], strides, strict=True):
        if outputs != math.ceil((inputs if padding == b"SAME" else inputs - taps + 1) / stride):
            return None
        before.append(max((outputs - 1) * stride + taps - inputs, 0) // 2)
    return Sliding(strides, tuple(before))


def cheapest(images: int, sides: tuple[int, int], w: tuple[int, ...], sliding: Sliding) -> Sliding | Tiling:
    """Counts each method's multiplications, for a chunk of images whose outputs have these sides."""
    channels, filters = w[2], padded(w[3])
    work: dict[Sliding | Tiling, float] = {sliding: images * math.prod((*sides, *w[:2])) * channels * filters}
    if sliding.strides == (1, 1) and min(w[:2]) > 1 and channels > FEW:
        for tile in itertools.product(*(range(2, MOST_POINTS - taps + 2) for taps in w[:2])):
            tiles = images * count_tiles(sides, tile)
            points = math.prod(m + taps - 1 for m, taps in zip(tile, w, strict=False))
            products = (tiles + FILTER * math.ceil(tiles / BLOCK)) * channels * filters
            transforms = TRANSFORM * tiles * (padded(channels) + filters)
            work[Tiling(tile, sliding.before, BLOCK)] = points * (products + transforms)
    return min(work, key=work.__getitem__)


RULES = {
    **dict.fromkeys((name for name in direct.ROLES if name.startswith("Conv")), convolution),
    **dict.fromkeys((name for name in direct.ROLES if name.startswith("Depthwise")), direct.direct),
}
