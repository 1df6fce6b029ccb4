"""The tape's gradients against finite differences, in float64, one layer at a time."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from cnn_raw import nn
from cnn_raw.analysis.checks.specimen import Specimen, Subject, innermost, unchanged
from cnn_raw.engine.build import make_loss

TOLERANCE = 1e-3
DIRECTIONS = 3
# A step that crosses a kink spoils one try, so a gradient is wrong only if it fails all of them.
# The largest step is for a layer that rounds to float32 inside.
STEPS = (1e-7, 1e-8, 1e-8, 1e-3)


def check_gradients(subject: Subject) -> list[str]:
    specimen = Specimen(subject, tf.float64)
    calls = specimen.calls(training=True)
    faults = []
    for call in calls:
        if type(call.layer) is nn.Sequential:  # it has no math of its own
            continue
        x, layer = tf.Variable(call.input), call.layer
        inside = {id(part) for part in layer.submodules}  # their weights have had their turn
        done = {id(w) for other in calls if id(other.layer) in inside for w in other.layer.variables}
        weights = [w for w in layer.trainable_variables if id(w) not in done]

        def forward(layer: nn.Layer = layer, x: tf.Variable = x) -> tf.Tensor:
            with unchanged(layer.non_trainable_variables):
                return layer(x.read_value(), training=True, seed=specimen.seed)

        for variable, fault in wrong_gradients(specimen, forward, [x, *weights]):
            name = "its input" if variable is x else specimen.names[id(variable)].rpartition("/")[2]
            faults.append((call, f"the gradient in {name} {fault}"))
    logits, loss = tf.Variable(calls[-1].output), make_loss(subject.recipe)
    of_loss = wrong_gradients(specimen, lambda: loss(logits.read_value(), specimen.targets), [logits])
    return innermost(faults) + [f"the loss: the gradient in the logits {fault}" for _, fault in of_loss]


def wrong_gradients(
    specimen: Specimen, forward: Callable[[], tf.Tensor], variables: Sequence[tf.Variable]
) -> list[tuple[tf.Variable, str]]:
    """For random u and d, <gradient of <u, y>, d> must be <u, y(v + h d) - y(v - h d)> / 2h."""
    with tf.GradientTape() as tape:
        y = forward()
    u = tf.constant(specimen.rng.standard_normal(y.shape), y.dtype)
    gradients = tape.gradient(y, variables, u, unconnected_gradients="zero")

    def shifted(variable: tf.Variable, by: tf.Tensor) -> tf.Tensor:
        with unchanged([variable]):
            variable.assign_add(by)
            return forward()

    wrong = []
    for variable, gradient in zip(variables, map(tf.convert_to_tensor, gradients), strict=True):
        tries = []
        for h in STEPS:
            directions = [specimen.noise(variable) for _ in range(DIRECTIONS)]
            taped = np.array([np.vdot(gradient, d) for d in directions])
            rises = [shifted(variable, h * d) - shifted(variable, -h * d) for d in directions]
            measured = np.array([np.vdot(u, rise) / (2 * h) for rise in rises])
            error, size = np.linalg.norm(taped - measured), np.linalg.norm(measured)
            if error <= TOLERANCE * size + 1e-14 * np.linalg.norm(y) / h:  # the second term is rounding
                break
            tries.append(error / (size + 1e-300))
        else:
            wrong.append((variable, wording(float(np.median(tries)), gradient)))
    return wrong


def wording(error: float, gradient: tf.Tensor) -> str:
    if not np.isfinite(error):
        return "is not finite"
    if not np.any(gradient):
        return "is cut off, though the output depends on it"
    return f"is {error:.1%} off its finite difference" if error < 10 else "is far off its finite difference"
