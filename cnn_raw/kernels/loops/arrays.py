"""The memory that traced loops read and write, a vector at a time."""

import math

import numpy as np
from llvmlite import ir

from cnn_raw.kernels.loops.code import (
    FLOAT,
    INT,
    LANES,
    LONG,
    POINTER,
    VECTOR,
    VOID,
    Code,
    Index,
    Position,
    Vector,
)

LINE = 16  # floats in a line of the cache


def padded(channels: int) -> int:
    return math.ceil(channels / LANES) * LANES


class Array:
    """Floats in row-major order. `array[..., c]` is the channels from c on, with zeros after the last."""

    def __init__(self, code: Code, start: ir.Value, shape: tuple[int, ...]) -> None:
        self.code, self.start, self.shape = code, start, shape
        self.strides = [math.prod(shape[k + 1 :]) for k in range(len(shape))]

    def address(self, index: tuple[Index, ...], writing: bool = False) -> ir.Value:
        offset = sum(i * stride for i, stride in zip(index, self.strides, strict=True))
        address = self.start
        if isinstance(offset, Position):
            address, offset = self.code.once("gep", address, offset.variable), offset.constant
        return self.code.once("gep", address, offset) if offset else address

    def lanes(self, channel: Index) -> ir.Value:
        """Which lanes hold a channel."""
        code, left = self.code, self.code.integer(channel * -1 + self.shape[-1])
        if (key := ("lanes", left)) not in code.known:
            left = code.spread(code.builder.trunc(left, INT))
            code.known[key] = code.builder.icmp_signed("<", left.type(list(range(LANES))), left)
        return code.known[key]

    def __getitem__(self, index: tuple[Index, ...]) -> Vector:
        code, address = self.code, self.address(index)
        if self.shape[-1] % LANES == 0:
            return Vector(code, code.builder.load(address, align=4, typ=VECTOR))
        some = address, INT(4), self.lanes(index[-1]), VECTOR(None)
        return Vector(code, code.call(f"llvm.masked.load.v{LANES}f32.p0", VECTOR, *some))

    def __setitem__(self, index: tuple[Index, ...], value: Vector) -> None:
        code, address = self.code, self.address(index, writing=True)
        if self.shape[-1] % LANES == 0:
            code.builder.store(value.llvm, address, align=4)
        else:
            code.call(
                f"llvm.masked.store.v{LANES}f32.p0", VOID, value.llvm, address, INT(4), self.lanes(index[-1])
            )

    def one(self, *index: Index) -> Vector:
        """A single element, in every lane."""
        return Vector(self.code, self.code.spread(self.code.builder.load(self.address(index), typ=FLOAT)))

    def view(self, corner: tuple[Index, ...], *axes: tuple[int, int]) -> "Array":
        """The same memory from `corner` on, with a (size, stride) for each axis."""
        view = Array(self.code, self.address(corner), tuple(size for size, _ in axes))
        view.strides = [stride for _, stride in axes]
        return view

    def part(self, first: Index) -> "Array":
        """self[first]"""
        corner = first, *[0] * (len(self.shape) - 1)
        return self.view(corner, *zip(self.shape[1:], self.strides[1:], strict=True))

    def clear(self) -> None:
        self.code.call("memset", POINTER, self.start, INT(0), LONG(self.shape[0] * self.strides[0] * 4))


class Endless(Array):
    """Images whose pixels outside the shape read as zero, and are not written."""

    def __init__(self, images: Array) -> None:
        super().__init__(images.code, images.start, images.shape)
        self.spare = table(self.code, np.zeros(LANES)).start, scratch(self.code, 1, LANES).start

    def address(self, index: tuple[Index, ...], writing: bool = False) -> ir.Value:
        code, pairs = self.code, zip(index[:3], self.shape, strict=False)
        n, i, j = (code.once("icmp_unsigned", "<", code.integer(k), size) for k, size in pairs)
        inside = code.once("and_", code.once("and_", n, i), j)
        return code.builder.select(inside, super().address(index), self.spare[writing])


def scratch(code: Code, *shape: int) -> Array:
    """Not cleared. Its planes are an odd number of lines apart, or they would evict one another."""
    start = code.once("gep", code.function.args[-1], code.workspace)
    array = Array(code, start, shape)
    array.strides[0] = (math.ceil(array.strides[0] / LINE) | 1) * LINE
    code.workspace += shape[0] * array.strides[0]
    return array


def table(code: Code, values: np.ndarray) -> Array:
    kind, module = ir.ArrayType(FLOAT, values.size), code.function.module
    start = ir.GlobalVariable(module, kind, module.get_unique_name("table"))
    start.initializer, start.global_constant, start.type = kind(values.ravel().tolist()), True, POINTER
    return Array(code, start, values.shape)
