"""A view of a model with some parts swapped, so that the formulas in nn/ need no hooks."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


def rewire(part: Any, change: Callable[[Any, Any], Any]) -> Any:
    """A copy that shares the variables, where each layer and variable becomes change(original, copy)."""
    if not isinstance(part, tf.Module):
        return change(part, part) if isinstance(part, tf.Variable) else part
    twin = object.__new__(type(part))
    for name, value in vars(part).items():
        holds_parts = any(isinstance(item, tf.Module | tf.Variable) for item in tf.nest.flatten(value))
        if holds_parts and not name.startswith("_self_"):  # those are tf.Module's own books
            value = tf.nest.map_structure(lambda item: rewire(item, change), value)
        vars(twin)[name] = value
    return change(part, twin)


class StandIn:
    """Takes a layer's place in a rewired model. A subclass writes `__call__`."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._layer, attribute)
