"""One loop over a shape, which reads arrays, takes any number of elementwise steps, and writes or sums."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from cnn_raw.kernels.loops.arrays import Array
from cnn_raw.kernels.loops.code import LANES, ROWS, Code, Index, Vector, largest_divisor
from cnn_raw.kernels.loops.functions import FUNCTIONS

BLOCK = 2**10  # elements whose sums stay in registers. Summing by blocks also rounds less


class Read(NamedTuple):
    dtype: str
    strides: tuple[int, ...]  # 0 along an axis that is broadcast


class Number(NamedTuple):
    dtype: str
    text: str  # unlike floats, texts tell 0.0 from -0.0, and equal themselves when they are NaN


class Apply(NamedTuple):
    function: str
    inputs: tuple[int, ...]  # places in the list of values
    settings: tuple[Any, ...] = ()


class Write(NamedTuple):
    value: int
    dtype: str
    strides: tuple[int, ...]  # 0 along an axis that is reduced
    offset: int = 0
    combine: str | None = None  # the function that joins a value to what is there already
    fill: str | None = None  # what is there at first


class Loop(NamedTuple):
    shape: tuple[int, ...]
    values: tuple[Read | Number | Apply, ...]
    writes: tuple[Write, ...]


def elementwise(code: Code, loop: Loop, *arrays: Array) -> None:
    """`arrays` has one for each Read, and then one for each Write. Parts share the outermost axis."""
    code.contract = False
    uses: list[Read | Write] = [*(value for value in loop.values if isinstance(value, Read)), *loop.writes]
    sizes, strides = merged_axes(loop.shape, [use.strides for use in uses])
    if code.parts[ROWS] > 1 and sizes[0] == 1 and (run := math.gcd(sizes[1], 256)) >= LANES:
        sizes, strides = [sizes[1] // run, run], [[run * step, step] for _, step in strides]
    views = [
        Array(code, array.start, [1], use.dtype).view(
            (getattr(use, "offset", 0),), *zip(sizes, s, strict=True)
        )
        for array, use, s in zip(arrays, uses, strides, strict=True)
    ]
    sources, targets = views[: -len(loop.writes)], views[-len(loop.writes) :]
    for write, array in zip(loop.writes, arrays[len(sources) :], strict=True):
        if write.fill:
            pieces = sizes[0] if code.parts[ROWS] > 1 else 1
            fill(Array(code, array.start, (pieces, array.shape[0] // pieces), write.dtype), float(write.fill))

    # The innermost loop runs down a block of rows if that lets sums stay in registers, and else along a row.
    *outer, rows, columns = sizes
    reduced = [t.strides for t, write in zip(targets, loop.writes, strict=True) if write.combine]
    down = any(s[-2] == 0 for s in reduced) and all(s[-1] for s in reduced)
    height = largest_divisor(rows, max(BLOCK // columns, 8)) if down else 1
    held = [k for k, w in enumerate(loop.writes) if w.combine and targets[k].strides[-2 if down else -1] == 0]

    def step(corner: tuple[Index, ...], lanes: int, totals: list[Vector], k: Index) -> list[Vector]:
        *place, i, j = corner
        i, j, before, after = i + k * down, j + k * (0 if down else lanes), iter(totals), []
        for view in (
            views if down else ()
        ):  # the processor cannot foresee this walk, so ask for the next block
            if all(view.strides[-2:]):
                code.prefetch(view.address((*place, i + height, j)))
        for start, width in registers(lanes):
            index = *place, i, j + start
            values = evaluate(code, loop, sources, index, width)
            for n, write in enumerate(loop.writes):
                if n in held:
                    after.append(FUNCTIONS[str(write.combine)](next(before), values[write.value]))
                else:
                    put(targets[n], index, values[write.value], write.combine)
        return after

    vectorized = all(view.strides[-1] in (0, 1) for view in views)
    shared, *inner = *outer, rows // height
    for *place, block in ((k, *rest) for k in code.share(ROWS, shared) for rest in code.grid(*inner)):
        for first, count, lanes in spans(columns) if vectorized else [(0, columns, 1)]:
            for j in code.range(count if down else 1):
                corner = *place, block * height, first + j * lanes
                sums = [(start, width, n) for start, width in registers(lanes) for n in held]
                totals = [code.constant(float(loop.writes[n].fill or 0), lanes=width) for _, width, n in sums]
                totals = code.sums(
                    (height if down else count,), functools.partial(step, corner, lanes), totals
                )
                for (start, _, n), total in zip(sums, totals, strict=True):
                    put(targets[n], (*corner[:-1], corner[-1] + start), total, loop.writes[n].combine)


def registers(lanes: int) -> list[tuple[int, int]]:
    """The first lane and the width of each. LLVM makes slow code of comparisons that are wider than one."""
    return [(start, min(LANES, lanes - start)) for start in range(0, lanes, LANES)]


def fill(rows: Array, value: float) -> None:
    for row in rows.code.share(ROWS, rows.shape[0]):
        for first, count, lanes in spans(rows.shape[1]):
            for k in rows.code.range(count * lanes, lanes):
                rows.store((row, first + k), rows.code.constant(value, rows.dtype, lanes))


def merged_axes(shape: Sequence[int], strides: list[tuple[int, ...]]) -> tuple[list[int], list[list[int]]]:
    """The same walk over fewer, longer axes, of which there are at least two."""
    axes: list[tuple[int, Sequence[int]]] = []
    for size, steps in zip(shape, zip(*strides, strict=True), strict=True):
        if axes and list(axes[-1][1]) == [size * step for step in steps]:
            axes[-1] = axes[-1][0] * size, steps
        elif size > 1:
            axes.append((size, steps))
    axes = [(1, [1] * len(strides))] * (2 - len(axes)) + axes
    return [size for size, _ in axes], [[steps[k] for _, steps in axes] for k in range(len(strides))]


def spans(columns: int) -> Iterator[tuple[int, int, int]]:
    """Covers a row with vectors: (first column, how many, their lanes). Two registers hide latency."""
    lanes = LANES if columns % (2 * LANES) == LANES else 2 * LANES
    count, rest = divmod(columns, lanes)
    if count:
        yield 0, count, lanes
    if rest:
        yield count * lanes, 1, rest


def evaluate(
    code: Code, loop: Loop, sources: list[Array], index: tuple[Index, ...], lanes: int
) -> list[Vector]:
    values: list[Vector] = []
    arrays = iter(sources)
    for value in loop.values:
        if isinstance(value, Apply):
            values.append(FUNCTIONS[value.function](*(values[k] for k in value.inputs), *value.settings))
        elif isinstance(value, Number):
            values.append(code.constant(float(value.text), value.dtype, lanes))
        else:
            array = next(arrays)
            values.append(array.load(index, lanes) if array.strides[-1] else array.one(*index, lanes=lanes))
    return values


def put(target: Array, index: tuple[Index, ...], value: Vector, combine: str | None) -> None:
    if combine:
        join = FUNCTIONS[combine]
        while target.strides[-1] == 0 and value.lanes > 1:  # all lanes go to one element
            part = 1 if value.lanes % 2 else value.lanes // 2
            value = functools.reduce(
                join, (value.pick(range(k, k + part)) for k in range(0, value.lanes, part))
            )
        value = join(target.load(index, value.lanes), value)
    target.store(index, value)


def concatenation(code: Code, axis: int, *arrays: Array) -> None:
    """Copies each array but the last into that one, side by side along an axis."""
    *parts, whole = (
        array.reshaped(math.prod(array.shape[:axis]), math.prod(array.shape[axis:])) for array in arrays
    )
    for row in code.range(whole.shape[0]):
        for part, start in zip(
            parts, itertools.accumulate((p.shape[1] for p in parts), initial=0), strict=False
        ):
            code.copy(whole.address((row, start)), part.address((row, 0)), part.shape[1])
