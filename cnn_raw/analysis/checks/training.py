"""The recipe's step must reach every weight, descend the loss that it returns, and learn a small batch."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import tensorflow as tf

from cnn_raw.analysis.checks.specimen import Specimen, Subject, seed_of
from cnn_raw.analysis.layer_table import behind
from cnn_raw.engine.feed import Batch
from cnn_raw.engine.probe import unchanged
from cnn_raw.engine.step import Learner, measures

IMAGES, STEPS, STEPS_RIGHT, WINDOW = 8, 300, 3, 10  # for learning by heart
TRIES = 12  # steps in which a gradient may reach a weight, as a step may drop layers or take turns
SAME_SUM, OTHER_ORDER = 1e-5, 1e-4  # what rounding may change of a gradient
SUMS, PRODUCTS = ("AddV2", "AddN", "Sub", "Neg", "Identity", "Cast"), ("Mul", "RealDiv")
NO_GRADIENT = ("StopGradient", "PyFunc", "PyFuncStateless", "Sign", "Round", "Floor", "Ceil")


class Taken(NamedTuple):
    """A gradient that the step took from one of its tapes."""

    target: Any
    upstream: Any
    gradients: dict[int, Any]  # by the weight's place in `learner.weights`


@contextlib.contextmanager
def noting_gradients(learner: Learner) -> Iterator[list[Taken]]:
    """Notes the gradients in the weights, from whichever tape and however the step asks for them."""
    taken: list[Taken] = []
    places, original = {id(w): k for k, w in enumerate(learner.weights)}, tf.GradientTape.gradient

    def gradient(
        tape: tf.GradientTape,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        *more: Any,
        **options: Any,
    ) -> Any:
        found = original(tape, target, sources, output_gradients, *more, **options)
        pairs = zip(tf.nest.flatten(sources), tf.nest.flatten(found), strict=True)
        if gradients := {places[id(source)]: g for source, g in pairs if id(source) in places}:
            taken.append(Taken(target, output_gradients, gradients))
        return found

    with mock.patch.object(tf.GradientTape, "gradient", gradient):
        yield taken


def names_of(learner: Learner, places: Sequence[int]) -> str:
    names = {id(v): name for name, v in learner.held().items()}
    return ", ".join(names[id(learner.weights[k])] for k in places)


def small_batch(subject: Subject, step: int) -> Batch:
    rate = tf.constant(subject.recipe.learning_rate * (1 - step / STEPS), tf.float32)
    return Batch(subject.x[:IMAGES], subject.targets[:IMAGES], rate, seed_of(step))


def check_variables(subject: Subject) -> list[str]:
    """Training itself refuses a variable that it would miss. This adds those that no gradient reaches."""
    trainer = subject.trainer
    with unchanged([*trainer.learner.state.values()]):
        trainer.step(small_batch(subject, 0))
        trainer.learner.outsiders.require_unchanged()
    learner = subject.specimen.learner
    waiting = set(range(len(learner.weights)))
    for step in range(TRIES):
        with unchanged(learner.weights), noting_gradients(learner) as taken:
            learner.step(learner, *subject.specimen.batch(step))
        pairs = [pair for one in taken for pair in one.gradients.items() if pair[1] is not None]
        waiting -= {k for k, g in pairs if np.any(tf.convert_to_tensor(g))}
        if not (waiting and taken):  # a step that uses no tape is judged by whether it learns
            return []
    return [f"no gradient reaches {names_of(learner, sorted(waiting))}. Put what must not move in nn.Frozen"]


def check_step(subject: Subject) -> list[str] | None:
    """An attack makes its images from the weights, yet means them as data. So either reading may hold."""
    if not subject.recipe.step:
        return None
    specimen = subject.specimen
    faults = tape_faults(specimen, images_are_data=False) and tape_faults(specimen, images_are_data=True)
    return faults or idle_terms(specimen)


def hiding_the_making_of_images(
    tape: tf.GradientTape, specimen: Specimen
) -> contextlib.AbstractContextManager:
    """To `tape` alone, images that the step made and gives to the model are then constants."""
    kind, inside = type(specimen.model), list[object]()
    forward = kind.__call__

    def call(model: Any, x: Any, *arguments: Any, **options: Any) -> tf.Tensor:
        is_image = not inside and tf.is_tensor(x) and x.shape[1:] == specimen.x.shape[1:]
        if is_image and x is not specimen.x:
            with tape.stop_recording():
                x = tf.identity(x)
        inside.append(model)  # a part of the model may be of its class
        y = forward(model, x, *arguments, **options)
        inside.pop()
        return y

    return mock.patch.object(kind, "__call__", call)


def tape_faults(specimen: Specimen, *, images_are_data: bool) -> list[str]:
    """Runs the step under one more tape, which sees all of it. The step's gradients must equal that one's."""
    learner, update, applied = specimen.learner, specimen.learner.update, []

    def noted_update(gradients: list, *arguments: Any, **options: Any) -> None:
        applied.append(dict(enumerate(gradients)))
        update(gradients, *arguments, **options)

    with (
        unchanged([*learner.state.values()]),
        mock.patch.object(learner, "update", noted_update),
        noting_gradients(learner) as taken,
        tf.GradientTape(persistent=True) as everything,
        hiding_the_making_of_images(everything, specimen) if images_are_data else contextlib.nullcontext(),
    ):
        loss = measures(learner.step(learner, *specimen.batch()), specimen.targets)["train_loss"]

    def vector(gradients: dict[int, Any]) -> list[np.ndarray]:
        given = [(gradients.get(k), w) for k, w in enumerate(learner.weights)]
        return [
            np.ravel(tf.zeros_like(w) if g is None else tf.convert_to_tensor(g)).astype(float)
            for g, w in given
        ]

    def true_gradient(target: Any, upstream: Any, places: Sequence[int]) -> list[np.ndarray]:
        found = everything.gradient(target, [learner.weights[k] for k in places], upstream)
        return vector(dict(zip(places, found, strict=True)))

    try:
        for target, upstream, gradients in taken:
            true = true_gradient(target, upstream, [*gradients])
            errors = [np.linalg.norm(a - b) for a, b in zip(vector(gradients), true, strict=True)]
            if np.linalg.norm(errors) > SAME_SUM * np.linalg.norm(np.concatenate(true)):
                return [
                    f"a part of the loss is computed outside the tape, so the gradient in "
                    f"{names_of(learner, [int(np.argmax(errors))])} lacks it. Move it into the `with` block; "
                    "or, if it is meant as a fixed target, put it through tf.stop_gradient"
                ]
        if not taken or any(everything.gradient(one.target, loss) is not None for one in taken):
            return []  # the loss that it returns is the one that it descends, or a part of that
        wanted = np.concatenate(true_gradient(loss, None, range(len(learner.weights))))
    except LookupError as error:  # the step's own tapes never came upon that operation
        return [f"a part of the loss is computed outside the tape, and has no gradient: {error}"]
    # The step may have taken that gradient in parts, or scaled. So any mix of those that it took will do.
    basis = np.stack([np.concatenate(vector(g)) for g in [*(one.gradients for one in taken), *applied]], 1)
    missing = np.linalg.norm(wanted - basis @ np.linalg.lstsq(basis, wanted)[0]) / (
        np.linalg.norm(wanted) or 1
    )
    if missing > OTHER_ORDER:
        return [
            f"the step returns one loss and descends another: {missing:.2%} of its gradient is never taken. "
            'Add every term inside the tape, and return other numbers as {"name": scalar}'
        ]
    return []


def idle_terms(specimen: Specimen) -> list[str]:
    """Finds, in the step's graph, a summand of the loss that depends on the weights but has no gradient."""
    learner = specimen.learner
    step = tf.function(lambda *batch: learner.step(learner, *batch)[0], autograph=False)
    graph = step.get_concrete_function(*specimen.batch()).graph
    handles = {id(w.handle) for w in learner.weights}
    weights = {inner.op for outer, inner in graph.captures if id(outer) in handles}

    def has_gradient(tensor: tf.Tensor) -> bool:
        return tensor.op.type not in NO_GRADIENT and (tensor.dtype.is_floating or tensor.dtype == tf.resource)

    waiting = list(graph.outputs)
    while waiting:
        term = waiting.pop()
        inputs = [tensor for tensor in term.op.inputs if behind(tensor) & weights]
        if term.shape.rank == 0 and (term.op.type in SUMS or (term.op.type in PRODUCTS and len(inputs) == 1)):
            waiting += inputs
        elif inputs and not behind(term, has_gradient) & weights:
            return [
                f"the loss has a term, from {term.op.type}, that depends on the weights but gives them no "
                "gradient. Compute it with TensorFlow's smooth operations, and without tf.stop_gradient"
            ]
    return []


def check_overfitting(subject: Subject) -> list[str]:
    """Passes once the loss has fallen and every image is right for a few steps on end.

    An own step may aim elsewhere, as at a teacher's answers. It passes too once its own loss has clearly
    fallen, and it does better than guessing.
    """
    count, guessing = len(subject.x[:IMAGES]), np.mean(subject.targets[:IMAGES], 0).max()
    losses, accuracies = [], []
    for k in range(STEPS):
        means = subject.trainer.step(small_batch(subject, k))
        losses.append(float(means["train_loss"]))
        accuracies.append(float(means["train_accuracy"]))
        if not np.isfinite(losses[-1]):
            return [f"the loss is {losses[-1]} at step {k + 1}. Look at the loss, or lower --learning_rate"]
        if accuracies[-STEPS_RIGHT:] == [1] * STEPS_RIGHT and losses[-1] < losses[0]:
            return []
        if subject.recipe.step and k >= 2 * WINDOW:
            fall = np.mean(losses[:WINDOW]) - np.mean(losses[-WINDOW:])
            if fall > 3 * np.std(losses[-WINDOW:]) and np.mean(accuracies[-WINDOW:]) > guessing + 1 / count:
                return []
    return [
        f"after {STEPS} steps, {round(count * accuracies[-1])} of {count} images are right, and the loss "
        f"went from {losses[0]:.3g} to {losses[-1]:.3g}. Look at the optimizer's sign, the loss and the "
        "learning rate"
    ]
