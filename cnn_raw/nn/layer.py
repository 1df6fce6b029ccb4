"""What a layer is, and the two ways to put layers together."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from cnn_raw.nn.noise import Seed, child_seed

MODULE_RECORDS = frozenset(vars(tf.Module()))


class Layer(tf.Module):
    """A formula and its variables. Images are [N, H, W, C].

    Subclasses write `__call__`, and `build` if they have variables. A variable or a layer kept in an
    attribute, or in a list or dict there, is trained and saved.
    """

    def __new__(cls, *args: object, **kwargs: object) -> "Layer":
        layer = super().__new__(cls)
        tf.Module.__init__(layer)  # so that a subclass's __init__ need not call super()
        return layer

    def build(self, x: tf.Tensor, rng: np.random.Generator) -> None:
        """Creates the variables for inputs like the sample batch `x`, in its dtype."""

    def __call__(self, x: tf.Tensor, *, training: bool, seed: Seed | None = None) -> tf.Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define __call__(self, x, *, training, seed)")


class Sequential(Layer):
    """y = last(... second(first(x)))."""

    def __init__(self, *layers: Layer) -> None:
        self.layers = list(layers)

    def build(self, x: tf.Tensor, rng: np.random.Generator) -> None:
        for layer in self.layers:
            layer.build(x, rng)
            x = layer(x, training=False, seed=None)

    def __call__(self, x: tf.Tensor, *, training: bool, seed: Seed | None = None) -> tf.Tensor:
        for position, layer in enumerate(self.layers):
            x = layer(x, training=training, seed=child_seed(seed, position))
        return x


class Residual(Sequential):
    """y = shortcut(x) + last(... first(x)). With no shortcut, the layers must keep the shape of x."""

    def __init__(self, *layers: Layer, shortcut: Layer | None = None) -> None:
        super().__init__(*layers)
        self.shortcut = shortcut

    def build(self, x: tf.Tensor, rng: np.random.Generator) -> None:
        super().build(x, rng)
        if self.shortcut:
            self.shortcut.build(x, rng)

    def __call__(self, x: tf.Tensor, *, training: bool, seed: Seed | None = None) -> tf.Tensor:
        y = super().__call__(x, training=training, seed=seed)
        if self.shortcut:
            x = self.shortcut(x, training=training, seed=child_seed(seed, len(self.layers)))
        return x + y


def attributes(holder: object) -> dict[str, Any]:
    """What an object holds, without the records that `tf.Module` keeps for itself."""
    held = getattr(holder, "__dict__", {}).items()
    return {name: value for name, value in held if name not in MODULE_RECORDS and name[:6] != "_self_"}


def parts(holder: object) -> list[Any]:
    """An object's attributes in the order that they were set, with lists and dicts opened."""
    return tf.nest.flatten(list(attributes(holder).values()))


def named_layers(model: Layer, prefix: str = "") -> Iterator[tuple[str, Layer]]:
    """Yields every layer inside `model` as ("3.1 Conv2D", layer), each before the layers that it holds."""
    inside = [part for part in parts(model) if isinstance(part, Layer)]
    for position, layer in enumerate(inside, 1):
        yield f"{prefix}{position} {type(layer).__name__}", layer
        yield from named_layers(layer, f"{prefix}{position}.")
