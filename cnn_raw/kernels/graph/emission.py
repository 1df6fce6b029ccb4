"""Turns a schedule into TensorFlow operations: one for each pass and core, and the plain ones between."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from cnn_raw.kernels.graph.nodes import Form, Formula, Kernel, Literal, Node, Plain, Scatter, Shape
from cnn_raw.kernels.graph.schedule import Pass, Step, domain, schedule
from cnn_raw.kernels.loops import operation
from cnn_raw.kernels.loops.arrays import row_major
from cnn_raw.kernels.loops.compiler import Routine, compiled
from cnn_raw.kernels.loops.elementwise import Apply, Loop, Number, Read, Write, elementwise
from cnn_raw.startup import cores


def even_parts(total: int, count: int) -> list[int]:
    return [total * (k + 1) // count - total * k // count for k in range(count)]


def core_shares(total: int) -> list[int]:
    return even_parts(total, min(cores(), total))


@functools.cache
def chunk_sizes(share: int, images: float) -> list[int]:
    """Chunks of about `images` each. Equal ones share their compiled code."""

    def misfit(count: int) -> float:
        return abs(math.log(share / count / images)) + (0.7 if share % count else 0)

    return even_parts(share, min(range(1, share + 1), key=misfit))


@functools.cache
def item_bytes(dtype: str) -> int:
    return tf.as_dtype(dtype).size


def adding(size: int) -> Routine:
    """Adds its first array to its second."""
    loop = Loop((size,), (Read("float32", (1,)),), (Write(0, "float32", (1,), combine="AddV2"),))
    return Routine(elementwise, loop, ((size,), (size,)))


class Emitter:
    """Compiles what `wanted` needs. `emit` then builds it in the current graph."""

    def __init__(self, wanted: Sequence[Node], batch: int) -> None:
        self.batch, self.shares = batch, core_shares(batch)
        self.order = schedule(wanted, batch)
        self.values: dict[Node, Any] = {}  # a tensor, or for a node in chunks a list with one for each core
        self.last_reader: dict[Node, Step] = {}
        self.mark: Callable[[Step | None], int] | None = (
            None  # a C function to call after each step, to time it
        )
        self.routines: dict[tuple[Step, int], Routine] = {}
        for item in self.order:
            for step in item.steps if isinstance(item, Pass) else [item]:
                self.last_reader |= dict.fromkeys(step.reads.values(), step)
                for images in {n for chunks in self.chunks(item) for n in chunks} if step is not item else ():
                    self.routines[step, images] = self.routine(step, images)
                    compiled(self.routines[step, images])

    def chunks(self, item: Any) -> list[list[int]]:
        """For each core, how many images it takes at a time."""
        return [chunk_sizes(share, item.images) for share in self.shares] if item.images else [[self.batch]]

    def shape(self, node: Node, images: int) -> Shape:
        return (node.shape[0] // self.batch * images, *node.shape[1:]) if node.chunked else node.shape

    def bytes(self, node: Node, images: int) -> int:
        return math.prod(self.shape(node, images)) * item_bytes(node.dtype)

    def routine(self, step: Step, images: int) -> Routine:
        first = step.results[0]
        if isinstance(first, Kernel):
            return Routine(
                first.loops, first.settings, tuple(self.shape(n, images) for n in (*first.inputs, first))
            )
        shape, places = domain(first)[0], {node: k for k, node in enumerate((*step.reads, *step.inside))}
        values: list[Read | Number | Apply] = []
        for node in step.reads:
            own = getattr(node, "strides", None) if not isinstance(node, Scatter) else None
            strides = [
                s * (size > 1) for s, size in zip(own or row_major(node.shape), node.shape, strict=True)
            ]
            values.append(Read(node.dtype, (0,) * (len(shape) - len(strides)) + tuple(strides)))
        for node in step.inside:
            if isinstance(node, Literal):
                values.append(Number(node.dtype, repr(float(node.value))))
            elif isinstance(node, Formula):
                values.append(
                    Apply(node.function, tuple(places[source] for source in node.inputs), node.settings)
                )
        writes = []
        for node in step.results:
            if isinstance(node, Scatter):
                fill = None if node.fill is None else repr(float(node.fill))
                writes.append(
                    Write(places[node.inputs[0]], node.dtype, node.strides, node.offset, node.combine, fill)
                )
            else:
                writes.append(Write(places[node], node.dtype, row_major(shape)))
        loop = Loop(
            self.shape(first.inputs[0] if isinstance(first, Scatter) else first, images),
            tuple(values),
            tuple(writes),
        )
        sizes = [()] * len(step.reads) + [(math.prod(self.shape(node, images)),) for node in step.results]
        return Routine(elementwise, loop, tuple(sizes))

    def emit(self) -> dict[Node, Any]:
        for item in self.order:
            if isinstance(item, Pass):
                self.run_pass(item)
            else:
                self.values[item.writes[0]] = self.run_plain(item)
        return self.values

    def run_plain(self, step: Step) -> Any:
        def value(source: Node, core: int = 0) -> Any:
            owner = step.reads[source]
            x = self.values[owner][core] if owner.chunked else self.values[owner]
            return x if owner.shape == source.shape else tf.reshape(x, self.shape(source, self.shares[core]))

        node, every_core = step.results[0], range(len(self.shares))
        if isinstance(node, Literal):
            return tf.constant(np.array(node.value, node.dtype))
        if not isinstance(node, Plain):  # a Recut
            if node.chunked:
                return tf.split(value(node.inputs[0]), [self.shape(node, share)[0] for share in self.shares])
            return tf.concat([value(node.inputs[0], core) for core in every_core], 0)
        if node.form is Form.WHOLE:
            return node.function(*map(value, node.inputs))
        parts = [node.function(*(value(source, core) for source in node.inputs)) for core in every_core]
        for part, share in zip(parts, self.shares, strict=True):
            part.set_shape(self.shape(node, share))
        return parts if node.chunked else tf.add_n(parts)

    def run_pass(self, item: Pass) -> None:
        steps, written = set(item.steps), [owner for step in item.steps for owner in step.writes]
        read = dict.fromkeys(owner for step in item.steps for owner in step.reads.values())
        inputs = [owner for owner in read if owner in self.values]
        outputs = [owner for owner in written if self.last_reader.get(owner) not in steps]
        programs: dict[int, tuple] = {}
        results = []
        for core, chunks in enumerate(self.chunks(item)):
            if (share := sum(chunks)) not in programs:
                calls, workspace = self.calls(item, [*inputs, *outputs], chunks)
                shapes = [(self.shape(owner, share), owner.dtype) for owner in outputs] + [
                    ((workspace,), "uint8")
                ]
                programs[share] = (
                    operation.program([self.bytes(n, share) for n in inputs], shapes, calls),
                    shapes,
                )
            table, shapes = programs[share]
            tensors = [self.values[owner][core] if owner.chunked else self.values[owner] for owner in inputs]
            results.append(operation.run(table, tensors, shapes))
        for k, owner in enumerate(outputs):
            parts = [result[k] for result in results]
            self.values[owner] = parts if owner.chunked else tf.add_n(parts) if len(parts) > 1 else parts[0]

    def calls(self, item: Pass, tensors: list[Node], chunks: list[int]) -> tuple[list[operation.Call], int]:
        """The calls that take one core's chunks through a pass, and the bytes of workspace that they need."""
        number, scratch = {owner: k for k, owner in enumerate(tensors, 1)}, 1 + len(tensors)
        offsets, end = self.lay_out(item, set(tensors), max(chunks))
        calls, workspace = [operation.Call(self.mark(None), [(0, 0)])] if self.mark else [], 0
        per_image = {owner: self.bytes(owner, 1) * owner.chunked for owner in tensors}
        for done, images in zip(itertools.accumulate(chunks, initial=0), chunks, strict=False):
            place = {owner: (scratch, offset) for owner, offset in offsets.items()}
            # The first chunk's sum goes straight to its tensor. The others' are added from the workspace.
            place |= {n: (k, done * per_image[n]) for n, k in number.items() if not (done and n in offsets)}
            for step in item.steps:
                first, code = step.results[0], compiled(self.routines[step, images]).result()
                places = [(scratch, end)]
                for node in first.inputs if isinstance(first, Kernel) else step.reads:
                    k, start = place[step.reads[node]]
                    skipped = 0 if isinstance(node, Scatter) else getattr(node, "offset", 0)
                    places.append((k, start + skipped * item_bytes(node.dtype)))
                calls.append(operation.Call(code.address, places + [place[owner] for owner in step.writes]))
                workspace = max(workspace, code.workspace)
                for owner in (owner for owner in step.writes if done and owner.form is Form.SUMMED):
                    add = compiled(adding(owner.size)).result()
                    calls.append(
                        operation.Call(add.address, [(scratch, end), place[owner], (number[owner], 0)])
                    )
                if self.mark:
                    calls.append(operation.Call(self.mark(step), [(0, 0)]))
        return calls, end + workspace

    def lay_out(self, item: Pass, tensors: set[Node], images: int) -> tuple[dict[Node, int], int]:
        """Where in the workspace each value of one chunk lies, and where they end. Dead values make room."""
        offsets: dict[Node, int] = {}
        free: dict[int, list[int]] = defaultdict(list)
        end = 0
        for step in item.steps:
            summed = [owner for owner in step.writes if owner.form is Form.SUMMED and item.images]
            for owner in (owner for owner in step.writes if owner not in tensors or owner in summed):
                if not free[size := self.bytes(owner, images)]:
                    free[size].append(end)
                    end += (math.ceil(size / 64) | 1) * 64  # an odd number of the cache's lines
                offsets[owner] = free[size].pop()
            done = [
                n
                for n in dict.fromkeys(step.reads.values())
                if n not in tensors and self.last_reader[n] is step
            ]
            for owner in done + summed:
                free[self.bytes(owner, images)].append(offsets[owner])
        return offsets, end
