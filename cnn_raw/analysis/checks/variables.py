"""Variables that training or a checkpoint would pass over."""

import numpy as np
import tensorflow as tf

from cnn_raw.analysis.checks.specimen import Specimen, Subject, innermost
from cnn_raw.engine.build import make_loss, short_name
from cnn_raw.engine.probe import Call


def check_variables(subject: Subject) -> list[str]:
    specimen = Specimen(subject)
    return without_gradient(specimen, subject) + unsaved(specimen)


def without_gradient(specimen: Specimen, subject: Subject) -> list[str]:
    weights = specimen.model.trainable_variables
    with tf.GradientTape() as tape:
        logits = specimen.model(specimen.x, training=True, seed=specimen.seed)
        loss = make_loss(subject.recipe)(logits, specimen.targets)
    gradients = map(tf.convert_to_tensor, tape.gradient(loss, weights, unconnected_gradients="zero"))
    dead = {id(w) for w, g in zip(weights, gradients, strict=True) if not np.any(g)}
    names = [name for key, name in specimen.names.items() if key in dead]
    return [f"no gradient reaches {', '.join(names)}"] if names else []


def unsaved(specimen: Specimen) -> list[str]:
    """A graph lists each variable that it touches, wherever the layer keeps it."""

    def strays(call: Call) -> list[tf.Variable]:
        forward = tf.function(
            lambda: call.layer(call.input, training=True, seed=specimen.seed), autograph=False
        )
        return [v for v in forward.get_concrete_function().variables if id(v) not in specimen.names]

    calls = specimen.calls(training=True)
    if not strays(calls[-1]):
        return []
    advice = "is neither trained nor saved. Keep it, as a tf.Variable, in an attribute of the layer"
    return innermost([(c, f"the variable {short_name(v)} {advice}") for c in calls for v in strays(c)])
