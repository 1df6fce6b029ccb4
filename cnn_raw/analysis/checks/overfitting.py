"""The recipe's own step must learn one small batch by heart."""

import numpy as np
import tensorflow as tf

from cnn_raw.analysis.checks.specimen import Subject
from cnn_raw.engine.build import build_model
from cnn_raw.engine.step import Learner, train_step

IMAGES, STEPS, STEPS_RIGHT = 8, 300, 3


def check_overfitting(subject: Subject) -> list[str]:
    """Passes once the loss has fallen and every image is right for a few steps on end."""
    recipe, labels = subject.recipe, np.argmax(subject.targets[:IMAGES], -1)
    learner = Learner(recipe, build_model(recipe, subject.x, subject.targets.shape[1]))

    @tf.function(autograph=False)
    def step(rate: tf.Tensor, seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return (recipe.step or train_step)(learner, subject.x[:IMAGES], subject.targets[:IMAGES], rate, seed)

    losses, hits = [], []
    for k in range(STEPS):
        loss, logits = step(
            tf.constant(recipe.learning_rate * (1 - k / STEPS)), tf.constant([1, k], tf.int64)
        )
        losses.append(float(loss))
        hits.append(int(np.sum(np.argmax(logits, -1) == labels)))
        if not np.isfinite(losses[-1]):
            return [f"the loss is {losses[-1]} at step {k + 1}. Look at the loss, or lower --learning_rate"]
        if hits[-STEPS_RIGHT:] == [len(labels)] * STEPS_RIGHT and losses[-1] < losses[0]:
            return []
    return [
        f"after {STEPS} steps, {hits[-1]} of {len(labels)} images are right, and the loss went from "
        f"{losses[0]:.3g} to {losses[-1]:.3g}. Look at the optimizer's sign, the loss and the learning rate"
    ]
