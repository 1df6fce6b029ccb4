"""Traces loops into LLVM's instructions, as `tf.function` traces a formula into a graph.

The body of `for i in code.range(n)` runs once, on a stand-in for i, and what it does is recorded.
Python's own loops are unrolled.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from llvmlite import binding, ir

FEATURES = binding.get_host_cpu_features()
LANES = 16 if FEATURES.get("avx512f") else 8 if FEATURES.get("avx") else 4  # floats in a register
REGISTERS = 16 if FEATURES.get("sse2") and LANES < 16 else 32
INT, LONG, FLOAT = ir.IntType(32), ir.IntType(64), ir.FloatType()
POINTER, VOID = ir.PointerType(), ir.VoidType()
VECTOR = ir.VectorType(FLOAT, LANES)
constant = functools.cache(VECTOR)  # spelling one out takes a while
Index: TypeAlias = "Position | int"


@dataclasses.dataclass
class Position:
    """An integer that is known only when the loops run: variable + constant. Neighbours share the first."""

    code: "Code"
    variable: ir.Value
    constant: int = 0

    def __add__(self, other: Index) -> "Position":
        if isinstance(other, int):
            return Position(self.code, self.variable, self.constant + other)
        both = self.code.once("add", self.variable, other.variable)
        return Position(self.code, both, self.constant + other.constant)

    def __mul__(self, factor: int) -> "Position":
        return Position(self.code, self.code.once("mul", self.variable, factor), self.constant * factor)

    def __divmod__(self, divisor: int) -> tuple["Position", ...]:
        code = self.code
        return tuple(Position(code, code.once(op, code.integer(self), divisor)) for op in ("udiv", "urem"))

    __radd__ = __add__


def arithmetic(name: str) -> Callable[["Vector", "Vector"], "Vector"]:
    def method(a: "Vector", b: "Vector") -> "Vector":  # "contract" makes one instruction of a * b + c
        return Vector(a.code, getattr(a.code.builder, name)(a.llvm, b.llvm, flags=["contract"]))

    return method


@dataclasses.dataclass
class Vector:
    """LANES floats: neighbouring channels of one pixel."""

    code: "Code"
    llvm: ir.Value

    __add__, __sub__, __mul__ = arithmetic("fadd"), arithmetic("fsub"), arithmetic("fmul")

    def __rmul__(self, factor: float) -> "Vector":
        return self if factor == 1 else self * Vector(self.code, constant(factor))


class Code:
    """One function that is being traced. Its arguments are addresses."""

    def __init__(self, module: ir.Module, name: str, arguments: int) -> None:
        self.function = ir.Function(module, ir.FunctionType(VOID, [POINTER] * arguments), name)
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self.known: dict[tuple, ir.Value] = {}
        self.workspace = 0  # how many floats its large arrays take

    def range(self, stop: int, step: int = 1) -> Iterator[Index]:
        """0, step, 2 * step, ... below `stop`."""
        if stop <= step:
            yield from range(0, stop, step)
            return
        builder = self.builder
        before, body, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        counter = builder.phi(LONG)
        counter.add_incoming(LONG(0), before)
        yield Position(self, counter)
        following = builder.add(counter, LONG(step))
        counter.add_incoming(following, builder.block)
        builder.cbranch(builder.icmp_signed("<", following, LONG(stop)), body, after)
        builder.position_at_end(after)

    def sums(
        self, sizes: tuple[int, ...], add: Callable, totals: list[Vector], *outer: Index
    ) -> list[Vector]:
        """totals = add(totals, *index), for each index below `sizes`. The totals stay in registers."""
        if not sizes:
            return add(totals, *outer)
        if sizes[0] == 1:
            return self.sums(sizes[1:], add, totals, *outer, 0)
        before, start = self.builder.block, totals
        for i in self.range(sizes[0]):
            carried = [self.builder.phi(VECTOR) for _ in start]
            totals = self.sums(sizes[1:], add, [Vector(self, phi) for phi in carried], *outer, i)
            for phi, first, following in zip(carried, start, totals, strict=True):
                phi.add_incoming(first.llvm, before)
                phi.add_incoming(following.llvm, self.builder.block)
        return totals

    def once(self, instruction: str, *arguments: Any) -> ir.Value:
        """An instruction without side effects. Every loop runs at least once, so an earlier one serves."""
        key = instruction, *arguments
        if key not in self.known:
            first, *rest = (LONG(a) if isinstance(a, int) else a for a in arguments)
            if instruction == "gep":  # LLVM's name for an address plus an offset
                self.known[key] = self.builder.gep(first, rest, source_etype=FLOAT)
            else:
                self.known[key] = getattr(self.builder, instruction)(first, *rest)
        return self.known[key]

    def integer(self, index: Index) -> ir.Value:
        return LONG(index) if isinstance(index, int) else self.once("add", index.variable, index.constant)

    def spread(self, element: ir.Value) -> ir.Value:
        """The element in every lane."""
        empty = ir.VectorType(element.type, LANES)(ir.Undefined)
        first = self.builder.insert_element(empty, element, INT(0))
        return self.builder.shuffle_vector(first, empty, ir.VectorType(INT, LANES)(None))

    def call(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        module, kind = self.function.module, ir.FunctionType(result, [a.type for a in arguments])
        return self.builder.call(module.globals.get(name) or ir.Function(module, kind, name), arguments)
