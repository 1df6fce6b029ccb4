"""Variables that a step touches, though neither the model nor the step holds them.

A teacher in a global is one. Such a variable is saved with the run. It must not need training and must not
change, because no optimizer would move it, and no second run could start it afresh.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from cnn_raw.engine.build import short_name
from cnn_raw.errors import UserError

REMEDY = "Make it in build(), and keep it in an attribute of a layer or of the step object"


def is_stored(variable: tf.Variable) -> bool:
    """Whether it is a weight of a finished run, which a step may use but never trains."""
    return bool(getattr(variable, "stored_in", None))


def not_among(variables: Iterable[tf.Variable], known: Iterable[tf.Variable]) -> list[tf.Variable]:
    """A variable that is mirrored on replicas counts with all its copies."""
    ids = {id(copy) for v in known for copy in (v, *getattr(v, "values", ()))}
    return list({id(v): v for v in variables if id(v) not in ids}.values())


def require_no_gradient(variables: Sequence[tf.Variable], gradients: Sequence[Any]) -> None:
    """For trainable variables that no optimizer has."""
    for variable, gradient in zip(variables, gradients, strict=True):
        if gradient is not None:
            raise UserError(
                f"the variable {described(variable)} has a gradient, but would not be trained. {REMEDY}; "
                "or, if it is meant to stay, put its result through tf.stop_gradient"
            )


def described(variable: tf.Variable) -> str:
    return f"{short_name(variable)} of shape {variable.shape.as_list()}"


class Outsiders:
    """`held` gives the variables that do have a holder."""

    def __init__(self, held: Callable[[], Iterable[tf.Variable]]) -> None:
        self.held = held
        self.variables: list[tf.Variable] = []
        self.first_values: list[np.ndarray] = []

    def note(self, touched: Iterable[tf.Variable]) -> None:
        for variable in not_among(touched, [*self.held(), *self.variables]):
            self.variables.append(variable)
            self.first_values.append(variable.numpy())

    def take_as_first_values(self) -> None:
        """For after a checkpoint has been restored."""
        self.first_values = [variable.numpy() for variable in self.variables]

    def require_unchanged(self) -> None:
        for variable, value in zip(self.variables, self.first_values, strict=True):
            if variable.numpy().tobytes() != value.tobytes():
                raise UserError(
                    f"training changes the variable {described(variable)}, which the run does not hold, so "
                    f"it could not be resumed or repeated. {REMEDY}. Draw random numbers from `seed`"
                )
