"""Each tensor of the traced graph in whichever form a rule needs: whole, or as chunks in a layout."""

import functools
from collections.abc import Callable, Hashable

import numpy as np
import tensorflow as tf

from cnn_raw.kernels.plan import HWNC, NHWC, Node, fused

TO_LAYOUT = {HWNC: (1, 2, 0, 3), NHWC: (2, 0, 1, 3)}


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
        if node.axis is None:
            return node
        rows = self.in_layout(node, NHWC)
        return self.once(
            (rows, "joined"), lambda: Node(tf.identity, (rows,), node.shape, sizes=(self.batch,))
        )

    def images(self, tensor: tf.Tensor, layout: int = HWNC) -> Node:
        """The traced tensor in chunks."""
        node = self[tensor]
        return self.in_layout(node if node.shape == static_shape(tensor) else self.whole(tensor), layout)

    def in_layout(self, node: Node, layout: int) -> Node:
        if node.axis is None:
            rows = Node(tf.identity, (node,), node.shape, axis=NHWC, sizes=(self.batch,))
            node = self.once((node, "rows"), lambda: rows)
        if node.axis == layout:
            return node
        turned = fused(lambda x: tf.transpose(x, TO_LAYOUT[layout]), node, shape=node.shape, axis=layout)
        self.shared[turned, node.axis] = node
        return self.once((node, layout), lambda: turned)

    def beside_images(self, node: Node) -> Node:
        """An operand that broadcasts against HWNC chunks as it did against the NHWC batch."""
        assert node.shape is not None
        shape = (1,) * (4 - len(node.shape)) + node.shape
        if len(node.shape) <= 1:
            return node
        if shape[0] == self.batch and len(node.shape) == 4:
            return self.in_layout(node, HWNC)
        node = self.joined(node)
        return self.once(
            (node, "beside"),
            lambda: fused(lambda x: tf.transpose(tf.reshape(x, shape), TO_LAYOUT[HWNC]), node),
        )
