"""A new step: sharpness-aware minimization (Foret and others, arXiv 2010.01412)."""

import tensorflow as tf

from cnn_raw import preset

RADIUS = 0.05


def step(learner, x, targets, rate, seed):
    """Moves by the gradient at the worst point within RADIUS of the weights, to first order."""

    def measure():
        with tf.GradientTape() as tape:
            logits = learner.logits(x, seed)
            loss = learner.loss(logits, targets)
        return loss, logits, learner.gradients(tape, loss)

    loss, logits, gradients = measure()
    uphill = RADIUS / (tf.linalg.global_norm(gradients) + 1e-12)
    for w, g in zip(learner.weights, gradients, strict=True):
        w.assign_add(uphill * g)
    _, _, gradients_uphill = measure()
    for w, g in zip(learner.weights, gradients, strict=True):
        w.assign_sub(uphill * g)
    learner.update(gradients_uphill, rate)
    return loss, logits


RECIPE = preset("raw").replace(step=step)
