"""Rules for pools, as elementwise steps on views of the images, which fuse with their neighbours."""

import functools
import math

import numpy as np
import tensorflow as tf

from cnn_raw.kernels.graph.nodes import Node, Shape
from cnn_raw.kernels.graph.plan import NoRule, Plan, held_as, static_shape
from cnn_raw.kernels.rules.convolution import zeros_before
from cnn_raw.kernels.rules.movement import box
from cnn_raw.kernels.rules.reductions import reduced

MOST_CANDIDATES = 25  # in the window of a max pool, whose comparisons are written out


class Pool:
    """The windows of a pool from images of shape x to images of shape y. They lie in a frame around x."""

    def __init__(self, op: tf.Operation, x: Shape, y: Shape, plan: Plan) -> None:
        size, strides = op.get_attr("ksize"), op.get_attr("strides")
        if held_as(op.outputs[0]) != "float32" or {*size[::3], *strides[::3]} != {1}:
            raise NoRule("it is not a pool of float32 over rows and columns")
        self.plan, self.x, self.y, self.size, self.strides = plan, x, y, tuple(size[1:3]), strides[1:3]
        before = zeros_before(op, x, self.size, y)
        sides = (max((y[k + 1] - 1) * self.strides[k] + self.size[k], before[k] + x[k + 1]) for k in range(2))
        self.frame, self.inside = (x[0], *sides, x[3]), box((0, *before, 0), x)

    def windows(self, frame: np.ndarray) -> np.ndarray:
        """[image, row, u, v, column, channel]"""
        every = np.lib.stride_tricks.sliding_window_view(frame, self.size, (1, 2))
        return every[:, :: self.strides[0], :: self.strides[1]][:, : self.y[1], : self.y[2]].transpose(
            0, 1, 4, 5, 2, 3
        )

    def framed(self, x: Node, fill: float) -> Node:
        return x if self.frame == self.x else self.plan.placed(x, self.frame, lambda a: a[self.inside], fill)

    def at(self, frame: Node, u: int, v: int) -> Node:
        """One element of every window."""
        return self.plan.selected(frame, lambda a: self.windows(a)[:, :, u, v])

    def beside_windows(self, y: Node) -> Node:
        return self.plan.reshaped(y, (*self.y[:2], 1, 1, *self.y[2:]))

    def gathered(self, slopes: Node) -> Node:
        """The input's gradient, from one for each place of each window."""
        plan, overlap = self.plan, any(np.greater(self.size, self.strides))
        slopes = plan.formula("Identity", slopes, shape=(*self.y[:2], *self.size, *self.y[2:]))
        covered = not overlap and slopes.size == math.prod(self.frame)
        frame = plan.placed(
            slopes, self.frame, self.windows, None if covered else 0, "AddV2" if overlap else None
        )
        return plan.selected(frame, lambda a: a[self.inside])

    def counts(self) -> Node:
        """How many pixels each window holds. Padding does not count."""
        ones = np.zeros((1, *self.frame[1:3], 1), np.float32)
        ones[self.inside] = 1
        counts = self.windows(ones).sum((2, 3))[0]
        return self.plan.constant(counts) if np.ptp(counts) else self.plan.literal(counts.item(0))


def max_pool(op: tf.Operation, plan: Plan) -> Node:
    """The forward pass notes which element won, so the gradient needs neither the input nor the output."""
    x, y = op.inputs[0], op.outputs[0] if op.type == "MaxPool" else op.inputs[1]
    pool = Pool(op, static_shape(x), static_shape(y), plan)
    if math.prod(pool.size) > MOST_CANDIDATES:
        raise NoRule(f"its window has over {MOST_CANDIDATES} pixels")
    frame, integer = pool.framed(plan.chunks(x), -math.inf), functools.partial(plan.literal, dtype="int32")
    best, *others = (pool.at(frame, u, v) for u, v in np.ndindex(pool.size))
    winner = integer(0)
    for k, other in enumerate(others, 1):
        winner = plan.formula(
            "SelectV2", plan.formula("Greater", other, best, dtype="bool"), integer(k), winner
        )
        best = plan.formula("Maximum", best, other)
    winner = plan.formula("Cast", winner, dtype="uint8", shape=pool.y, settings=("uint8",), keep=True)
    if op.type == "MaxPool":
        return best
    if op.type == "MaxPoolGradGrad":  # takes, from its third input, what lies at the winner's place
        frame, picked = pool.framed(plan.chunks(op.inputs[2]), 0), plan.literal(0.0)
        for k, place in enumerate(np.ndindex(pool.size)):
            won = plan.formula("Equal", winner, plan.literal(k, "uint8"), dtype="bool")
            picked = plan.formula("SelectV2", won, pool.at(frame, *place), picked)
        return picked
    places = plan.constant(np.arange(1 + len(others), dtype=np.uint8).reshape(*pool.size, 1, 1))
    won = plan.formula("Equal", pool.beside_windows(winner), places, dtype="bool")
    return pool.gathered(
        plan.formula("SelectV2", won, pool.beside_windows(plan.chunks(op.inputs[2])), plan.literal(0.0))
    )


def average_pool(op: tf.Operation, plan: Plan) -> Node:
    pool = Pool(op, static_shape(op.inputs[0]), static_shape(op.outputs[0]), plan)
    sums = reduced(
        plan.selected(pool.framed(plan.chunks(op.inputs[0]), 0), pool.windows), {2, 3}, "Sum", plan
    )
    return plan.formula("RealDiv", plan.reshaped(sums, pool.y), pool.counts())


def average_pool_gradient(op: tf.Operation, plan: Plan) -> Node:
    pool = Pool(op, static_shape(op.outputs[0]), static_shape(op.inputs[1]), plan)
    return pool.gathered(
        pool.beside_windows(plan.formula("RealDiv", plan.chunks(op.inputs[1]), pool.counts()))
    )


RULES = {
    "MaxPool": max_pool,
    "MaxPoolGrad": max_pool,
    "MaxPoolGradGrad": max_pool,
    "AvgPool": average_pool,
    "AvgPoolGrad": average_pool_gradient,
}
