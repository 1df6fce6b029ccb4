"""Products in bfloat16. Two of them lie in one word, and one instruction multiplies both and adds them up.

So a sum over words is half as long. The loops for float32 run on the words as they stand.
"""

import math

from cnn_raw.kernels.loops.arrays import Array, scratch
from cnn_raw.kernels.loops.code import FEATURES, Vector
from cnn_raw.kernels.loops.elementwise import spans
from cnn_raw.kernels.loops.functions import FUNCTIONS

# Only AMD's processors have sse4a. On Intel's the instruction is no faster than two for float32.
PAIRS_PAY = bool(FEATURES.get("avx512bf16") and FEATURES.get("sse4a"))


def dot(total: Vector, a: Vector, b: Vector) -> Vector:
    """total + a * b, or for words total + a.low * b.low + a.high * b.high."""
    if a.dtype == "float32":
        return total + a * b
    code, halves = total.code, f"<{2 * a.lanes} x bfloat>"
    factors = (f"{halves} {code.once(f'bitcast {words} to {halves}')}" for words in (a, b))
    return Vector(code, code.call(total.type(), "llvm.x86.avx512bf16.dpbf16ps.512", str(total), *factors))


def channel_pairs(x: Array) -> Array:
    """For a sum over the channels: the same memory, as words. Other types stay as they are."""
    if x.dtype != "uint16":
        return x
    return Array(x.code, x.start, (*x.shape[:-1], x.shape[-1] // 2), "uint32")


def image_pairs(x: Array) -> Array:
    """For a sum over the images: each word has a value of the first half of them, and one of the second."""
    if x.dtype != "uint16":
        return x
    code, shape = x.code, (math.ceil(x.shape[0] / 2), *x.shape[1:])
    half, flat = math.prod(shape), x.reshaped(math.prod(x.shape))
    words, paired = scratch(code, 1, half, dtype="uint32"), flat.shape[0] - half
    for start, size in ((0, paired), (paired, half - paired)):  # an odd image is paired with zeros
        for first, count, lanes in spans(size):
            for k in code.range(count * lanes, lanes):
                low = flat.load((start + first + k,), lanes)
                high = flat.load((half + first + k,), lanes) if start < paired else low.like(0)
                words.store((0, start + first + k), FUNCTIONS["Pair16"](low, high))
    return words.reshaped(*shape)
