"""Turns a plan into TensorFlow operations: one call a chunk, and one XLA function a cluster.

A node's level counts the cuts before it, where a fused value has to be stored: for a matrix product, for
a sum over the batch, or for another group. The stored values of one level and group form a cluster.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from cnn_raw.kernels.plan import BATCH, Node, Sizes, chunk_sizes
from cnn_raw.kernels.warm_up import compile_once


def emit(wanted: Sequence[Node]) -> list[Any]:
    """Builds what `wanted` needs, and returns their values."""
    nodes = in_order(wanted)
    level: dict[Node, int] = {}
    for node in nodes:
        level[node] = max((level[i] + is_cut(i, node) for i in (*node.inputs, *node.after)), default=0)
    stored = {i for node in nodes for i in node.inputs if is_cut(i, node)} | set(wanted)
    stored |= {i for node in nodes for i in node.inputs if i.keep and level[i] < level[node]}
    asked = {i: node.sizes for node in nodes for i in node.inputs if node.sizes}

    values = Values()
    for _, members in itertools.groupby(sorted(nodes, key=level.__getitem__), level.__getitem__):
        clusters: dict[Hashable, list[Node]] = defaultdict(list)
        for node in members:
            if node.group is None:
                values.run_alone(node)
            elif node in stored:
                clusters[node.group].append(node)
        for outputs in clusters.values():
            values.run_fused(outputs, [asked[node] for node in outputs if node in asked])
    return [values.whole[node] for node in wanted]


def in_order(wanted: Sequence[Node]) -> list[Node]:
    """`wanted` and all that they need, each after its inputs."""
    done: dict[Node, None] = {}
    stack = list(reversed(wanted))
    while stack:
        missing = [i for i in (*stack[-1].inputs, *stack[-1].after) if i not in done]
        if missing:
            stack += reversed(missing)
        else:
            done[stack.pop()] = None
    return list(done)


def is_cut(source: Node, reader: Node) -> bool:
    summed = source.group == BATCH and not source.chunked
    return source.group is not None and (summed or source.group != reader.group)


class Values:
    """What has been computed: whole tensors, and chunks in each grouping that was asked for."""

    def __init__(self) -> None:
        self.whole: dict[Node, Any] = {}
        self.chunks: dict[Node, dict[Sizes, list[tf.Tensor]]] = {}

    def run_alone(self, node: Node) -> None:
        if node.sizes is None:
            self.whole[node] = node.function(*(self.whole[i] for i in node.inputs))
        elif len(node.sizes) == 1:
            self.store(
                node, node.sizes, [node.function(*(self.parts(i, node.sizes)[0] for i in node.inputs))]
            )
        else:
            self.run(lambda *xs: [node.function(*xs)], node.inputs, [node], node.sizes, compiled=False)

    def run_fused(self, outputs: list[Node], asked: list[Sizes]) -> None:
        inputs: dict[Node, None] = {}
        inside: dict[Node, None] = {}

        def visit(node: Node) -> None:
            if not node.literal and (node in self.whole or node in self.chunks):
                inputs[node] = None
            elif node not in inside:
                for source in node.inputs:
                    visit(source)
                inside[node] = None

        def cluster(*tensors: tf.Tensor) -> list[tf.Tensor]:
            known = dict(zip(inputs, tensors, strict=True))
            for node in inside:
                known[node] = node.function(*(known[i] for i in node.inputs))
            return [known[node] for node in outputs]

        for node in outputs:
            visit(node)
        sizes: Sizes = (1,)
        if outputs[0].group == BATCH:  # the finest chunks belong to the largest tensors
            sizes = max((next(iter(self.chunks[i])) for i in inputs if i in self.chunks), key=len)
            if len(sizes) == 1:
                sizes = max([chunk_sizes(sizes[0], sizes[0]), *asked], key=len)
        self.run(cluster, list(inputs), outputs, sizes, compiled=True)

    def run(
        self, function: Callable, inputs: Sequence[Node], outputs: list[Node], sizes: Sizes, *, compiled: bool
    ) -> None:
        """Calls `function` on each chunk, tracing it once for each size of chunk."""
        traced: dict[int, Callable] = {}
        results = []
        for size, *tensors in zip(sizes, *(self.parts(i, sizes) for i in inputs), strict=True):
            if size not in traced:
                wrapped = tf.function(function, autograph=False, jit_compile=compiled or None)
                traced[size] = wrapped.get_concrete_function(*tensors)
                if compiled:
                    traced[size] = compile_once(traced[size])
            results.append(traced[size](*tensors))
        for node, parts in zip(outputs, zip(*results, strict=True), strict=True):
            self.store(node, sizes, list(parts))

    def store(self, node: Node, sizes: Sizes, parts: list[tf.Tensor]) -> None:
        if not node.chunked:
            self.whole[node] = tf.add_n(parts) if len(parts) > 1 else parts[0]
        else:
            self.chunks[node] = {sizes: parts}

    def parts(self, node: Node, sizes: Sizes) -> list[tf.Tensor]:
        """The value for each chunk, cut or joined from the chunks that it was made in."""
        if not node.chunked:
            return [self.whole[node]] * len(sizes)
        groupings = self.chunks[node]
        if sizes not in groupings:
            groupings[sizes] = regroup(next(iter(groupings.values())), sizes)
        return groupings[sizes]


def regroup(parts: list[tf.Tensor], sizes: Sizes) -> list[tf.Tensor]:
    """The same images in chunks of other sizes."""
    ends = list(itertools.accumulate(sizes))
    pieces: list[list[tf.Tensor]] = [[] for _ in sizes]
    start = 0
    for part in parts:
        stop = start + part.shape[0]
        shares = {k: min(stop, end) - max(start, end - sizes[k]) for k, end in enumerate(ends)}
        shares = {k: share for k, share in shares.items() if share > 0}
        cut = tf.split(part, list(shares.values())) if len(shares) > 1 else [part]
        for k, piece in zip(shares, cut, strict=True):
            pieces[k].append(piece)
        start = stop
    return [tf.concat(group, 0) if len(group) > 1 else group[0] for group in pieces]
