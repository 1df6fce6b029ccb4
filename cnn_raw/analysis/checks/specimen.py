"""A network made ready for checking: one small batch, and what each layer gets from it."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from cnn_raw import nn
from cnn_raw.engine.build import build_model, named_variables
from cnn_raw.engine.probe import Call, trace_layers
from cnn_raw.recipes import Recipe

SEED = (1, 2)


class Subject(NamedTuple):
    """What is checked. `x` holds normalized training images, and `targets` their one-hot labels."""

    recipe: Recipe
    x: tf.Tensor
    targets: tf.Tensor


class Specimen:
    """The recipe's model with noise added to its inputs and weights.

    Noise breaks the ties and exact zeros where a gradient is not defined, and moves the weights off the
    starting zeros and ones that hide a wrong term.
    """

    def __init__(self, subject: Subject, dtype: tf.DType = tf.float32, examples: int = 4) -> None:
        self.rng = np.random.default_rng(0)
        x, self.targets = tf.cast(subject.x, dtype), tf.cast(subject.targets[:examples], dtype)
        self.model = build_model(subject.recipe, x, self.targets.shape[1])
        self.names = {id(v): name for name, v in named_variables(self.model).items()}
        self.seed = tf.constant(SEED, tf.int64)
        self.x = x[:examples] + 0.1 * self.noise(x[:examples])
        for w in self.model.trainable_variables:
            w.assign_add(0.1 * self.noise(w))

    def noise(self, like: tf.Tensor) -> tf.Tensor:
        """Normal noise, as large as `like` typically is."""
        size = np.sqrt(np.mean(np.square(like))) or 1
        return tf.constant(size * self.rng.standard_normal(like.shape, np.float32), like.dtype)

    def calls(self, *, training: bool) -> list[Call]:
        """Each call from one tensor to another: a block after its contents, and the model last."""
        with unchanged(self.model.variables):
            y, calls = trace_layers(
                self.model, self.x, training=training, seed=self.seed if training else None
            )
        calls.append(Call(type(self.model).__name__, self.model, self.x, y))
        calls = [call for call in calls if is_real(call.input) and is_real(call.output) and is_unary(call)]
        return [call._replace(input=self.untied(call.input)) for call in calls]

    def untied(self, x: tf.Tensor) -> tf.Tensor:
        """Parts the zeros and equal values that a ReLU leaves, within the range that a formula may need."""
        share = tf.constant(self.rng.uniform(0, 0.1, x.shape), x.dtype)
        return tf.where(x == 0, share * tf.reduce_max(tf.abs(x)), (1 - share) * x)


def is_unary(call: Call) -> bool:
    """A part that takes further arguments is checked through the block that calls it."""
    try:
        inspect.signature(call.layer).bind(call.input, training=True, seed=None)
    except TypeError:
        return False
    return True


def is_real(value: object) -> bool:
    return isinstance(value, tf.Tensor) and value.dtype.is_floating


@contextlib.contextmanager
def unchanged(variables: Sequence[tf.Variable]) -> Iterator[None]:
    """Puts the variables back afterwards."""
    values = [tf.identity(v) for v in variables]
    try:
        yield
    finally:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)


def innermost(faults: Sequence[tuple[Call, str]]) -> list[str]:
    """Words the faults, but for those of a block that holds a faulty layer."""
    faulty = {id(call.layer) for call, _ in faults}
    return [
        f"{call.name}: {fault}"
        for call, fault in faults
        if not any(id(inner) in faulty for _, inner in nn.named_layers(call.layer))
    ]


def relative_error(found: tf.Tensor, expected: tf.Tensor) -> float:
    """The largest difference, as a share of the largest value. Infinite where either is not finite."""
    error = np.abs(np.subtract(found, expected)).max(initial=0) / (np.abs(expected).max(initial=0) + 1e-30)
    return float(error) if np.isfinite(error) else np.inf
