"""Looks inside a model: what goes into each layer, what comes out, and the gradient there.

It runs a view of the model in which some parts are swapped, so the formulas in nn/ need no hooks.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from cnn_raw import nn
from cnn_raw.nn.layer import attributes


@contextlib.contextmanager
def rewired(model: nn.Layer, change: Callable[[Any, Any], Any]) -> Iterator[nn.Layer]:
    """A view that shares the variables, in which each layer and variable becomes change(original, copy).

    What a layer of the view stores on itself, such as a penalty, is on the original afterwards.
    """
    views: dict[int, Any] = {}
    as_made: list[tuple[tf.Module, tf.Module, dict[str, Any]]] = []

    def view_of(part: Any) -> Any:
        if id(part) in views or not isinstance(part, tf.Module | tf.Variable):
            return views.get(id(part), part)
        if isinstance(part, tf.Variable):
            return views.setdefault(id(part), change(part, part))
        twin = views[id(part)] = object.__new__(type(part))
        vars(twin).update(vars(part))
        for name, value in attributes(part).items():
            if any(isinstance(item, tf.Module | tf.Variable) for item in tf.nest.flatten(value)):
                vars(twin)[name] = tf.nest.map_structure(view_of, value)
        as_made.append((part, change(part, twin), attributes(twin)))
        return twin

    yield view_of(model)
    for original, twin, before in as_made:
        vars(original).update(
            {k: v for k, v in attributes(twin).items() if k not in before or before[k] is not v}
        )


def intercepted(twin: Any, around: Callable) -> Any:
    """Sends each call of a view's layer through around(call, x, ...). It stays an instance of its class."""
    vars(twin)["_around"] = around
    object.__setattr__(twin, "__class__", intercepting(twin.__class__))
    return twin


@functools.lru_cache(256)
def intercepting(kind: type) -> type:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._around(functools.partial(kind.__call__, self), *args, **kwargs)

    return type(kind)(kind.__name__, (kind,), {"__call__": call, "__module__": __name__})


@contextlib.contextmanager
def unchanged(variables: Sequence[tf.Variable]) -> Iterator[None]:
    """Puts the variables back afterwards."""
    values = [tf.identity(v) for v in variables]
    try:
        yield
    finally:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)


class Call(NamedTuple):
    name: str
    layer: nn.Layer
    input: tf.Tensor
    output: tf.Tensor


def trace_layers(
    model: nn.Layer, x: tf.Tensor, *, training: bool, seed: nn.Seed | None = None
) -> tuple[tf.Tensor, list[Call]]:
    """The output, and the call of each of `nn.named_layers` as it ends: a block follows its contents."""
    names: dict[int, list[str]] = {}  # a layer that stands in two places has two names
    for name, layer in nn.named_layers(model):
        names.setdefault(id(layer), []).append(name)
    calls: list[Call] = []

    def watched(original: Any, twin: Any) -> Any:
        def noting(call: Callable, x: tf.Tensor, *args: Any, **kwargs: Any) -> tf.Tensor:
            y = call(x, *args, **kwargs)
            calls.append(Call(next(places), original, x, y))
            return y

        places = itertools.cycle(names.get(id(original), ()))
        return intercepted(twin, noting) if id(original) in names else twin

    with rewired(model, watched) as view:
        return view(x, training=training, seed=seed), calls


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
