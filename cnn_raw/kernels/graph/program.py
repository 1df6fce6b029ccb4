"""Turns a pass into calls of compiled loops: which code each step runs, and where each of its arrays lies."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable

from cnn_raw.kernels.graph.nodes import Form, Formula, Kernel, Literal, Node, Scatter, View
from cnn_raw.kernels.graph.schedule import Pass, Step, domain
from cnn_raw.kernels.loops.arrays import item_bytes, row_major
from cnn_raw.kernels.loops.compiler import Routine, compiled
from cnn_raw.kernels.loops.elementwise import Apply, Loop, Number, Read, Write, elementwise
from cnn_raw.kernels.loops.operation import Call

Clock = Callable[[Step | None], int]  # gives a C function to call after a step, or before the first


def routine(step: Step, images: int, batch: int) -> Routine:
    """The step, for a chunk of so many images."""
    first = step.results[0]
    if isinstance(first, Kernel):
        return Routine(
            first.loops, first.settings, tuple(n.part(images, batch) for n in (*first.inputs, first))
        )
    shape = domain(first).part(images, batch)
    values: list[Read | Number | Apply] = []
    places = {node: k for k, node in enumerate((*step.reads, *step.inside))}
    for node in step.reads:
        strides = node.strides if isinstance(node, View) else row_major(node.shape)
        strides = tuple(stride * (size > 1) for stride, size in zip(strides, node.shape, strict=True))
        values.append(Read(node.dtype, (0,) * (len(shape) - len(strides)) + strides))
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
    sizes = [()] * len(step.reads) + [(math.prod(node.part(images, batch)),) for node in step.results]
    return Routine(elementwise, Loop(shape, tuple(values), tuple(writes)), tuple(sizes))


def adding(size: int) -> Routine:
    """Adds its first array to its second."""
    loop = Loop((size,), (Read("float32", (1,)),), (Write(0, "float32", (1,), combine="AddV2"),))
    return Routine(elementwise, loop, ((size,), (size,)))


class Program:
    """A pass, whose loops start to compile at once. What no later step reads lives in a workspace."""

    def __init__(self, plan: Pass, batch: int, last_reader: dict[Node, Step]) -> None:
        self.steps, self.chunks, self.batch, self.last_reader = plan.steps, plan.chunks, batch, last_reader
        written = dict.fromkeys(owner for step in self.steps for owner in step.writes)
        read = dict.fromkeys(owner for step in self.steps for owner in step.reads.values())
        own = set(self.steps)
        self.inputs = [owner for owner in read if owner not in written]
        self.outputs = [owner for owner in written if last_reader.get(owner) not in own]
        self.numbers = {owner: k for k, owner in enumerate((*self.inputs, *self.outputs), 1)}
        sizes = set(itertools.chain(*self.chunks))
        self.code = {(step, n): compiled(routine(step, n, batch)) for step in self.steps for n in sizes}

    def bytes(self, node: Node, images: int) -> int:
        return math.prod(node.part(images, self.batch)) * item_bytes(node.dtype)

    def calls(self, chunks: list[int], clock: Clock | None) -> tuple[list[Call], int]:
        """The calls that take one core's chunks through the pass, and the bytes of workspace they need."""
        workspace, (offsets, end) = len(self.numbers) + 1, self.lay_out(max(chunks))
        calls = [Call(clock(None), [(workspace, end)])] if clock else []
        for done, images in zip(itertools.accumulate(chunks, initial=0), chunks, strict=False):
            place = {owner: (k, self.bytes(owner, done) * owner.chunked) for owner, k in self.numbers.items()}
            # The first chunk's sum goes straight to its tensor. The others' are added from the workspace.
            place |= {
                n: (workspace, offset) for n, offset in offsets.items() if done or n not in self.numbers
            }
            for step in self.steps:
                first, arrays = step.results[0], [(workspace, end)]
                for node in first.inputs if isinstance(first, Kernel) else step.reads:
                    tensor, start = place[step.reads[node]]
                    skipped = node.offset if isinstance(node, View) else 0
                    arrays.append((tensor, start + skipped * item_bytes(node.dtype)))
                arrays += [place[owner] for owner in step.writes]
                calls.append(Call(self.code[step, images].result().address, arrays))
                for owner in (owner for owner in step.writes if done and owner.form is Form.SUMMED):
                    arrays = [(workspace, end), place[owner], (self.numbers[owner], 0)]
                    calls.append(Call(compiled(adding(owner.size)).result().address, arrays))
                if clock:
                    calls.append(Call(clock(step), [(workspace, end)]))
        return calls, end + max(code.result().workspace for code in self.code.values())

    def lay_out(self, images: int) -> tuple[dict[Node, int], int]:
        """Where in the workspace each value of one chunk lies, and where they end. Dead values make room."""
        offsets: dict[Node, int] = {}
        free: dict[int, list[int]] = defaultdict(list)
        end = 0
        for step in self.steps:
            summed = [owner for owner in step.writes if owner.form is Form.SUMMED]
            for owner in (owner for owner in step.writes if owner not in self.numbers or owner in summed):
                if not free[size := self.bytes(owner, images)]:
                    free[size].append(end)
                    end += (math.ceil(size / 64) | 1) * 64  # an odd number of the cache's lines
                offsets[owner] = free[size].pop()
            read = (owner for owner in dict.fromkeys(step.reads.values()) if owner not in self.numbers)
            for owner in (*summed, *(owner for owner in read if self.last_reader[owner] is step)):
                free[self.bytes(owner, images)].append(offsets[owner])
        return offsets, end
