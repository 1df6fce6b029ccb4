"""Builds a schedule as TensorFlow operations: one for each pass and core, and the plain ones between."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from cnn_raw.kernels.graph.nodes import Form, Literal, Node, Plain
from cnn_raw.kernels.graph.program import Clock, Program
from cnn_raw.kernels.graph.schedule import Pass, Step, core_shares, each_step
from cnn_raw.kernels.loops import operation


class Emitter:
    """Adds to the graph that is being built."""

    def __init__(self, batch: int, clock: Clock | None) -> None:
        self.batch, self.shares, self.clock = batch, core_shares(batch), clock
        self.values: dict[Node, Any] = {}  # a tensor, or for a node in chunks a list with one for each core

    def emit(self, order: Sequence[Step | Pass]) -> dict[Node, Any]:
        last_reader = {owner: step for step in each_step(order) for owner in step.reads.values()}
        for item in [Program(i, self.batch, last_reader) if isinstance(i, Pass) else i for i in order]:
            if isinstance(item, Program):
                self.run_program(item)
            else:
                self.values[item.writes[0]] = self.run_plain(item)
        return self.values

    def held(self, owner: Node, core: int) -> Any:
        return self.values[owner][core] if owner.chunked else self.values[owner]

    def run_plain(self, step: Step) -> Any:
        def value(source: Node, core: int = 0) -> Any:
            x, reshaped = self.held(step.reads[source], core), step.reads[source].shape != source.shape
            return tf.reshape(x, source.part(self.shares[core], self.batch)) if reshaped else x

        node, every_core = step.results[0], range(len(self.shares))
        if isinstance(node, Literal):
            return tf.constant(np.array(node.value, node.dtype))
        if not isinstance(node, Plain):  # a Recut
            if node.chunked:
                return tf.split(value(node.inputs[0]), [node.part(n, self.batch)[0] for n in self.shares])
            return tf.concat([value(node.inputs[0], core) for core in every_core], 0)
        if node.form is Form.WHOLE:
            return node.function(*map(value, node.inputs))
        parts = [node.function(*(value(source, core) for source in node.inputs)) for core in every_core]
        for part, share in zip(parts, self.shares, strict=True):
            part.set_shape(node.part(share, self.batch))
        return parts if node.chunked else tf.add_n(parts)

    def run_program(self, program: Program) -> None:
        tables: dict[int, operation.Table] = {}
        results = []
        for core, chunks in enumerate(program.chunks):
            if (share := sum(chunks)) not in tables:
                calls, workspace = program.calls(chunks, self.clock)
                outputs = [(owner.part(share, self.batch), owner.dtype) for owner in program.outputs]
                sizes = [program.bytes(owner, share) for owner in program.inputs]
                tables[share] = operation.Table(sizes, [*outputs, ((workspace,), "uint8")], calls)
            results.append(tables[share].run([self.held(owner, core) for owner in program.inputs]))
        for owner, *parts in zip(program.outputs, *results, strict=False):
            self.values[owner] = parts if owner.chunked else tf.add_n(parts) if len(parts) > 1 else parts[0]
