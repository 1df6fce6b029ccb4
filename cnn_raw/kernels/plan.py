"""The nodes of a rewritten graph, and how a batch is cut into chunks."""

import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from cnn_raw.startup import cores

Sizes: TypeAlias = tuple[int, ...]  # how many images each chunk holds
CHUNK = 2**19  # elements of a convolution's input and output together, which should stay in the cache
BATCH = "batch"  # the group of everything that is fused chunk by chunk


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """function(*inputs), computed once, or once for each chunk of the batch."""

    function: Callable
    inputs: tuple["Node", ...] = ()
    shape: tuple[int, ...] | None = None  # of the whole result
    chunked: bool = False  # the result stays in chunks; if not, the chunks' results are added up
    sizes: Sizes | None = None  # the chunks that it runs on; a fused node takes its inputs' chunks
    group: Hashable = None  # nodes of one group may be compiled into one function
    keep: bool = False  # worth storing for later, where other fused nodes are computed again
    literal: bool = False  # a small constant, copied into each function that uses it
    after: tuple["Node", ...] = ()  # reads and writes of variables that must come first


def fused(function: Callable, *inputs: Node, **settings: Any) -> Node:
    """A step on each chunk that XLA compiles together with its neighbours."""
    return Node(function, inputs, group=BATCH, **{"chunked": True, **settings})


def materialized(x: tf.Tensor) -> tf.Tensor:
    """Makes XLA compute x into memory, and not again inside each loop that reads it."""
    return xla.optimization_barrier(x)[0]


def replay(op: tf.Operation, *inputs: tf.Tensor) -> tf.Operation:
    """The same operation on other inputs, in the graph that is being built."""
    dtypes = [output.dtype for output in op.outputs]
    attributes = dict(op.node_def.attr)
    attributes.pop("_class", None)  # these name nodes of the old graph
    return tf.compat.v1.get_default_graph().create_op(op.type, list(inputs), dtypes, attrs=attributes)


def chunk_sizes(batch: int, images: float) -> Sizes:
    """Chunks of about `images` each, as many for every core. Equal ones share their compiled code."""
    workers = min(cores(), batch)

    def misfit(count: int) -> float:
        return abs(math.log(batch / count / images)) + (0.5 if batch % count else 0)

    count = min(range(workers, batch + 1, workers), key=misfit)
    return tuple(batch * (k + 1) // count - batch * k // count for k in range(count))
