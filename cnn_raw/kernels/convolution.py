"""The rule that picks a way to convolve, from shapes alone, for a convolution and its two gradients."""

import itertools
import math
from collections.abc import Callable

import tensorflow as tf

from cnn_raw.kernels import direct
from cnn_raw.kernels.loops.arrays import padded
from cnn_raw.kernels.loops.operation import AVAILABLE, run
from cnn_raw.kernels.loops.transforms import MOST_POINTS
from cnn_raw.kernels.loops.windows import Sliding, windows, windows_filter_gradient
from cnn_raw.kernels.loops.winograd import Tiling, winograd, winograd_filter_gradient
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
    strides, backward = tuple(op.get_attr("strides")[1:3]), op.type == "Conv2DBackpropInput"
    ordinary = set(op.get_attr("dilations")) == {1} and op.get_attr("padding") != b"EXPLICIT"
    ordinary &= x.shape[3] == w.shape[2] and x.dtype == tf.float32 and not (backward and strides != (1, 1))
    if not (AVAILABLE and ordinary and y.shape.num_elements() and direct.on_batch(op, operands)):
        return direct.direct(op, operands)
    before = tuple(
        max((outputs - 1) * stride + taps - inputs, 0) // 2
        for inputs, outputs, taps, stride in zip(x.shape[1:3], y.shape[1:3], w.shape, strides, strict=False)
    )
    # The three passes share their chunks, which hold a block of tiles even where that overflows the cache.
    tiles = math.prod(math.ceil(side / 8) for side in y.shape[1:3])
    pixels = math.prod(x.shape[1:]) + math.prod(y.shape[1:])
    sizes = chunk_sizes(operands.batch, max(CHUNK / pixels, BLOCK / tiles * (w.shape[2] > FEW)))
    shape, summed, taps = tuple(op.outputs[0].shape), op.type == "Conv2DBackpropFilter", tuple(w.shape)
    if backward:  # dx is dy convolved with the filter turned round
        turned = Node(lambda w: tf.transpose(tf.reverse(w, [0, 1]), [0, 1, 3, 2]), (operands.whole(w),))
        inputs, y, taps = (operands.images(y), turned), x, (*taps[:2], taps[3], taps[2])
        before = tuple(n - 1 - zeros for n, zeros in zip(taps, before, strict=False))
    else:
        inputs = operands.images(x), operands.images(y) if summed else operands.whole(w)
    method = cheapest(max(sizes), y.shape[1:3], taps, Sliding(strides, before))

    def function(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
        return run(LOOPS[type(method)][summed], method, a, b, shape if summed else (a.shape[0], *shape[1:]))

    return Node(function, inputs, shape, not summed, sizes, summed=summed)


def cheapest(images: int, sides: tuple[int, int], w: tuple[int, ...], sliding: Sliding) -> Sliding | Tiling:
    """Counts each method's multiplications, for a chunk of images whose outputs have these sides."""
    channels, filters = w[2], padded(w[3])
    work: dict[Sliding | Tiling, float] = {sliding: images * math.prod((*sides, *w[:2])) * channels * filters}
    if sliding.strides == (1, 1) and min(w[:2]) > 1 and channels > FEW:
        for tile in itertools.product(*(range(2, MOST_POINTS - taps + 2) for taps in w[:2])):
            tiles = images * math.prod(math.ceil(n / m) for n, m in zip(sides, tile, strict=True))
            points = math.prod(m + taps - 1 for m, taps in zip(tile, w, strict=False))
            products = (tiles + FILTER * math.ceil(tiles / BLOCK)) * channels * filters
            transforms = TRANSFORM * tiles * (padded(channels) + filters)
            work[Tiling(tile, sliding.before, BLOCK)] = points * (products + transforms)
    return min(work, key=work.__getitem__)


RULES = {
    name: convolution if name.startswith("Conv") else direct.direct for name in direct.ROLES if "Conv" in name
}
