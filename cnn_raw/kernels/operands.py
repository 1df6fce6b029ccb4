"""Each tensor of the traced graph in whichever form a rule needs: whole, or as chunks."""

import functools
from collections.abc import Callable, Hashable

import numpy as np
import tensorflow as tf

from cnn_raw.kernels.plan import Node


def static_shape(tensor: tf.Tensor) -> tuple[int, ...] | None:
    return tuple(tensor.shape) if tensor.shape.is_fully_defined() else None


def literal(value: np.ndarray) -> Node:
    return Node(functools.partial(tf.constant, value), shape=np.shape(value), literal=True)


class Operands:
    """A tensor's node may be smaller than the tensor: broadcasting is put off until something needs it."""

    def __init__(self, batch: int) -> None:
        self.batch = batch
        self.nodes: dict[str, Node] = {}
        self.shared: dict[Hashable, Node] = {}
        self.counterparts: dict[Node, Node] = {}  # the same value, whole and in chunks

    def __getitem__(self, tensor: tf.Tensor) -> Node:
        return self.nodes[tensor.name]

    def once(self, key: Hashable, make: Callable[[], Node]) -> Node:
        """One node for all who ask with this key."""
        if key not in self.shared:
            self.shared[key] = make()
        return self.shared[key]

    def holds_images(self, shape: tuple[int, ...] | None) -> bool:
        return shape is not None and len(shape) == 4 and shape[0] == self.batch and shape[1] * shape[2] > 1

    def whole(self, tensor: tf.Tensor) -> Node:
        """Exactly the traced tensor."""
        node, shape = self.joined(self[tensor]), static_shape(tensor)
        if node.shape == shape:
            return node
        return self.once((node, shape), lambda: Node(lambda x: tf.broadcast_to(x, shape), (node,), shape))

    def joined(self, node: Node) -> Node:
        return self.converted(node) if node.chunked else node

    def images(self, tensor: tf.Tensor) -> Node:
        """The traced tensor in chunks."""
        node = self[tensor] if self[tensor].shape == static_shape(tensor) else self.whole(tensor)
        return node if node.chunked else self.converted(node)

    def beside_images(self, node: Node) -> Node:
        """An operand that broadcasts against each chunk as it did against the batch."""
        shape = node.shape or ()
        by_image = len(shape) == 4 and shape[0] == self.batch
        return node if node.chunked == by_image else self.converted(node)

    def converted(self, node: Node) -> Node:
        """Chunks for a whole tensor, and the other way round."""
        if node not in self.counterparts:
            other = Node(tf.identity, (node,), node.shape, not node.chunked, sizes=(self.batch,))
            self.counterparts |= {node: other, other: node}
        return self.counterparts[node]
