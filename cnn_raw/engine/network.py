"""Makes the objects that a recipe describes: its model, optimizer, loss and schedule."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from cnn_raw import nn, optim
from cnn_raw.errors import UserError
from cnn_raw.recipes import Recipe

OPTIMIZERS: dict[str, Callable[[], optim.Optimizer]] = {
    "adam": optim.Adam,
    "sgd": lambda: optim.SGD(0.9, nesterov=True),
    "muon": optim.Muon,
}
SHAPE_ONLY = {
    layer.build for layer in (nn.Layer, nn.Sequential, nn.Conv2D, nn.Dense, nn.BatchNorm, nn.MaxPool)
}


def build_model(recipe: Recipe, sample: tf.Tensor, classes: int) -> nn.Layer:
    """The recipe's network at its starting weights, in the dtype of `sample`, a normalized batch."""
    model, sample = recipe.model(classes), tf.convert_to_tensor(sample)
    if not isinstance(model, nn.Layer):
        raise UserError(f"the recipe's model(classes) must return a Layer, not {type(model).__name__}")
    rng = np.random.default_rng([recipe.seed, *b"weights"])
    if type(model) is nn.Sequential:  # the whole sample goes only as deep as a layer may read its values
        depth = max((k for k, layer in enumerate(model.layers, 1) if reads_values(layer)), default=0)
        front, back = nn.Sequential(*model.layers[:depth]), nn.Sequential(*model.layers[depth:])
        front.build(sample, rng)
        back.build(front(sample[:2], training=False), rng)
    else:
        model.build(sample, rng)
    shape = model(sample[:2], training=False, seed=None).shape
    if shape[1:] != [classes]:
        raise UserError(
            f"the model gives {shape[1:]} for an image, not {classes} logits. End it in Dense(classes)"
        )
    return model


def reads_values(layer: nn.Layer) -> bool:
    inside = [layer, *(inner for _, inner in nn.named_layers(layer))]
    return any(type(inner).build not in SHAPE_ONLY for inner in inside)


def short_name(v: tf.Variable) -> str:
    """The name that its author gave it, without a scope."""
    return v.name.split(":")[0].split("/")[-1]


def named_variables(model: nn.Layer) -> dict[str, tf.Variable]:
    """Every variable as "3 Conv2D/w", from the first layer to the last."""
    layers = [(type(model).__name__, model), *nn.named_layers(model)]
    owners = {id(v): k for k, (_, layer) in enumerate(layers) for v in layer.variables}  # the innermost wins
    named: dict[str, tf.Variable] = {}
    for v in sorted(model.variables, key=lambda v: owners[id(v)]):
        name = f"{layers[owners[id(v)]][0]}/{short_name(v)}"
        while name in named:
            name += "'"
        named[name] = v
    return named


def make_optimizer(recipe: Recipe) -> optim.Optimizer:
    """A fresh optimizer, not yet built."""
    given = OPTIMIZERS[recipe.optimizer] if isinstance(recipe.optimizer, str) else recipe.optimizer
    optimizer = copy.deepcopy(given if isinstance(given, optim.Optimizer) else given())
    if not isinstance(optimizer, optim.Optimizer):
        raise UserError(f"the recipe's optimizer() must return an Optimizer, not {type(optimizer).__name__}")
    if recipe.weight_decay:
        for part in (optimizer, *optimizer.submodules):
            part.weight_decay = recipe.weight_decay
    return optimizer


def make_loss(recipe: Recipe) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor]:
    return getattr(nn, recipe.loss) if isinstance(recipe.loss, str) else recipe.loss


def make_schedule(recipe: Recipe) -> optim.Schedule:
    schedule: Any = getattr(optim, recipe.schedule) if isinstance(recipe.schedule, str) else recipe.schedule
    return optim.warm_up(schedule, recipe.warmup)
