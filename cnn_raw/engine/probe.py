"""Looks inside a model: what goes into each layer, what comes out, and the gradient there.

It runs a view of the model in which some parts are swapped, so the formulas in nn/ need no hooks.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from cnn_raw import nn
from cnn_raw.nn.layer import attributes


def rewire(part: Any, change: Callable[[Any, Any], Any]) -> Any:
    """A copy that shares the variables, where each layer and variable becomes change(original, copy)."""
    if not isinstance(part, tf.Module):
        return change(part, part) if isinstance(part, tf.Variable) else part
    twin = object.__new__(type(part))
    vars(twin).update(vars(part))
    for name, value in attributes(part).items():
        if any(isinstance(item, tf.Module | tf.Variable) for item in tf.nest.flatten(value)):
            vars(twin)[name] = tf.nest.map_structure(lambda item: rewire(item, change), value)
    return change(part, twin)


@contextlib.contextmanager
def unchanged(variables: Sequence[tf.Variable]) -> Iterator[None]:
    """Puts the variables back afterwards."""
    values = [tf.identity(v) for v in variables]
    try:
        yield
    finally:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)


class StandIn:
    """Takes a layer's place in a rewired model. A subclass writes `__call__`."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._layer, attribute)


class Call(NamedTuple):
    name: str
    layer: nn.Layer
    input: tf.Tensor
    output: tf.Tensor


class Watched(StandIn):
    """Notes each call of a layer."""

    def __init__(self, name: str, original: nn.Layer, twin: nn.Layer, calls: list[Call]) -> None:
        super().__init__(twin)
        self._notes = name, original, calls

    def __call__(self, x: tf.Tensor, *args: Any, **kwargs: Any) -> tf.Tensor:
        name, original, calls = self._notes
        y = self._layer(x, *args, **kwargs)
        calls.append(Call(name, original, x, y))
        return y


def trace_layers(
    model: nn.Layer, x: tf.Tensor, *, training: bool, seed: nn.Seed | None = None
) -> tuple[tf.Tensor, list[Call]]:
    """The output, and the call of each of `nn.named_layers` as it ends: a block follows its contents."""
    names = {id(layer): name for name, layer in nn.named_layers(model)}
    calls: list[Call] = []
    watched = rewire(
        model, lambda old, new: Watched(names[id(old)], old, new, calls) if id(old) in names else new
    )
    return watched(x, training=training, seed=seed), calls


def trace_gradients(
    model: nn.Layer,
    x: tf.Tensor,
    loss: Callable[[tf.Tensor], tf.Tensor],
    *,
    training: bool,
    seed: nn.Seed | None = None,
) -> list[tuple[Call, tf.Tensor]]:
    """Each call that gives one tensor, with the gradient of loss(logits) in that tensor."""
    with tf.GradientTape() as tape:
        tape.watch(x)
        logits, calls = trace_layers(model, x, training=training, seed=seed)
        value = loss(logits)
    calls = [call for call in calls if tf.is_tensor(call.output) and call.output.dtype.is_floating]
    gradients = tape.gradient(value, [call.output for call in calls], unconnected_gradients="zero")
    return list(zip(calls, gradients, strict=True))
