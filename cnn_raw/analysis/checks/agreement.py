"""Eager against compiled, and plain against fast kernels: each layer alone, on the very same input."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from cnn_raw import kernels, nn
from cnn_raw.analysis.checks.specimen import Specimen, Subject, innermost, relative_error, unchanged
from cnn_raw.engine.build import make_loss, make_optimizer
from cnn_raw.engine.step import Learner

Wrap = Callable[[Callable], Callable]
# In a block, rounding can tip a ReLU or a pool the other way, and so send a gradient elsewhere.
BLOCK_GRADIENTS = 0.1
SEVERAL_CHUNKS = 16  # examples, so that the fast kernels split the batch
FROZEN = "Compiling freezes Python values: keep state in variables, and draw random numbers from `seed`"


def eager(function: Callable) -> Callable:
    return function


def compiled(function: Callable) -> Callable:
    graphs: list[Callable] = []  # tracing it by hand keeps TensorFlow from warning of repeated traces

    def call(*arguments: object) -> object:
        if not graphs:
            graphs.append(tf.function(function, autograph=False).get_concrete_function(*arguments))
        return graphs[0](*arguments)

    return call


def fast(function: Callable) -> Callable:
    return compiled(kernels.accelerate(function))


def check_compiled(subject: Subject) -> list[str]:
    faults = layer_faults(subject, eager, compiled, 1e-5) + update_faults(subject, eager, compiled, 1e-4)
    faults = faults or step_faults(subject, eager, compiled)
    return [f"{fault} when compiled. {FROZEN}" for fault in faults]


def check_kernels(subject: Subject) -> list[str]:
    faults = layer_faults(subject, compiled, fast, 3e-4) + update_faults(subject, compiled, fast, 3e-4)
    faults = faults or step_faults(subject, compiled, fast)
    return [f"{fault} under the fast kernels. Train with --kernels plain" for fault in faults]


def layer_faults(subject: Subject, reference: Wrap, other: Wrap, tolerance: float) -> list[str]:
    specimen = Specimen(subject, examples=SEVERAL_CHUNKS if other is fast else 4)
    calls = specimen.calls(training=True)

    def results(inputs: list[tf.Tensor], upstreams: list[tf.Tensor]) -> list[dict[str, tf.Tensor]]:
        found = []
        for call, x, upstream in zip(calls, inputs, upstreams, strict=True):
            weights = call.layer.trainable_variables
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = call.layer(x, training=True, seed=specimen.seed)
            found.append({"output": y})
            fused_whole = other is fast and call is calls[-1]
            if type(call.layer) is not nn.Sequential or fused_whole:
                dx, *dw = tape.gradient(y, [x, *weights], upstream, unconnected_gradients="zero")
                found[-1]["input's gradient"] = tf.convert_to_tensor(dx)
                if dw:
                    found[-1]["weights' gradient"] = joined(dw)
        return found

    arguments = [call.input for call in calls], [specimen.noise(call.output) for call in calls]
    with unchanged(specimen.model.variables):
        expected = reference(results)(*arguments)
    faults = []
    for call, ours, theirs in zip(calls, other(results)(*arguments), expected, strict=True):
        depth = 1 + len(call.layer.submodules)  # rounding adds up through a block
        single = depth == 1 and type(call.layer).__module__.startswith("cnn_raw.nn")
        for part in sorted(ours, key="output".__ne__):
            if part == "output" or single:
                error, limit = relative_error(ours[part], theirs[part]), tolerance * depth
            else:
                error, limit = distance(ours[part], theirs[part]), BLOCK_GRADIENTS
            if not error <= limit:
                faults.append((call, f"its {part} changes by {error:.1e}"))
                break
    return innermost(faults)


def update_faults(subject: Subject, reference: Wrap, other: Wrap, tolerance: float) -> list[str]:
    """The loss, the augmentation, and three steps of the optimizer on random gradients."""
    recipe = subject.recipe

    def results(wrap: Wrap) -> dict[str, tf.Tensor]:
        specimen, optimizer = Specimen(subject), make_optimizer(recipe)
        weights = specimen.model.trainable_variables
        optimizer.build(weights)
        start = [tf.identity(w) for w in weights]

        def step(x: tf.Tensor, logits: tf.Tensor, gradients: list[tf.Tensor], rate: tf.Tensor) -> dict:
            optimizer.apply(gradients, weights, rate)
            found = {"the loss": make_loss(recipe)(logits, specimen.targets)}
            if recipe.augment:
                found["the augmentation"] = recipe.augment(x, specimen.targets, specimen.seed)[0]
            return found

        step = wrap(step)
        for _ in range(3):  # a rate of 1 keeps the moves well above the weights' rounding
            noise = tf.nest.map_structure(specimen.noise, [specimen.targets, start])
            found = step(specimen.x, *noise, tf.constant(1.0))
        return found | {"the optimizer's update": joined(weights) - joined(start)}

    expected, found = results(reference), results(other)
    errors = {part: relative_error(found[part], expected[part]) for part in expected}
    return [f"{part} changes by {error:.1e}" for part, error in errors.items() if error > tolerance]


def step_faults(subject: Subject, reference: Wrap, other: Wrap) -> list[str]:
    """Two calls of a recipe's own step. They use SGD, as Adam would blow rounding up into whole steps."""
    if (step := subject.recipe.step) is None:
        return []

    def moves(wrap: Wrap) -> tf.Tensor:
        specimen = Specimen(subject, examples=SEVERAL_CHUNKS)
        learner = Learner(subject.recipe.replace(optimizer="sgd"), specimen.model)
        start, take = joined(learner.weights), wrap(lambda *batch: step(learner, *batch))
        for _ in range(2):
            take(specimen.x, specimen.targets, tf.constant(1e-4), specimen.seed)
        return joined(learner.weights) - start

    error = distance(moves(other), moves(reference))
    return [] if error <= BLOCK_GRADIENTS else [f"the step's update changes by {error:.1e}"]


def joined(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0)


def distance(found: tf.Tensor, expected: tf.Tensor) -> float:
    """Relative, in the Euclidean norm, where a few stray elements count for little."""
    return float(tf.norm(found - expected) / (tf.norm(expected) + 1e-30))
