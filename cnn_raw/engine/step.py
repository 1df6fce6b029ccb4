"""One training step: from a batch to the weight update."""

import numpy as np
import tensorflow as tf

from cnn_raw import nn, optim
from cnn_raw.engine.build import make_loss, make_optimizer, named_variables, short_name
from cnn_raw.engine.precision import HALVES, LossScale, in_half_precision
from cnn_raw.engine.replicas import mean_over_replicas
from cnn_raw.errors import UserError
from cnn_raw.recipes import Recipe


def train_step(
    learner: "Learner", x: tf.Tensor, targets: tf.Tensor, rate: tf.Tensor, seed: nn.Seed
) -> tuple[tf.Tensor, tf.Tensor]:
    """x is normalized, [N, H, W, C], and targets are [N, classes]. A recipe's `step` replaces this."""
    with tf.GradientTape() as tape:
        logits = learner.logits(x, seed)  # [N, classes]
        loss = learner.loss(logits, targets)
    gradients = learner.gradients(tape, loss)
    learner.update(gradients, rate)
    return loss, logits


class Learner:
    """The parts of a step, as the recipe sets them. They work alike on any number of replicas."""

    def __init__(self, recipe: Recipe, model: nn.Layer, class_weights: np.ndarray | None = None) -> None:
        self.recipe, self.model, self.class_weights = recipe, model, class_weights
        self.weights = [w for w in named_variables(model).values() if w.trainable]
        self.optimizer = make_optimizer(recipe)
        self.optimizer.build(self.weights)
        self.average = optim.WeightAverage(self.weights, recipe.average) if recipe.average else None
        self.loss_scale = LossScale() if recipe.precision == "mixed_float16" else None

    @property
    def state(self) -> dict[str, tf.Variable]:
        """Every variable that a step may change, by its name in a checkpoint."""
        state = named_variables(self.model)
        for part in ("optimizer", "average", "loss_scale"):
            variables = getattr(getattr(self, part), "variables", ())
            state |= {f"{part} {k}/{short_name(v)}": v for k, v in enumerate(variables)}
        return state

    def logits(self, x: tf.Tensor, seed: nn.Seed) -> tf.Tensor:
        if half := HALVES.get(self.recipe.precision):
            model = in_half_precision(self.model, half)
            return tf.cast(model(tf.cast(x, half), training=True, seed=seed), x.dtype)
        return self.model(x, training=True, seed=seed)

    def loss(self, logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        """The mean over the whole batch of class weight times loss, plus the L2 penalty."""
        smoothing, l2 = self.recipe.label_smoothing, self.recipe.l2
        smoothed = nn.smooth_labels(targets, smoothing) if smoothing else targets
        losses = make_loss(self.recipe)(logits, smoothed)  # [N]
        if losses.shape.rank != 1:
            raise UserError(f"the loss must give one number for each image, not shape {losses.shape}")
        if self.class_weights is not None:
            losses *= tf.reduce_sum(targets * self.class_weights, -1)
        loss = nn.batch_mean(losses[:, None])[0]
        if l2:
            loss += l2 * nn.l2_penalty([w for w in self.weights if w.shape.rank > 1][:-1])
        return loss

    def gradients(self, tape: tf.GradientTape, loss: tf.Tensor) -> list[tf.Tensor | None]:
        """One for each of `weights`; None where the loss does not depend on it."""
        if self.loss_scale:
            return mean_over_replicas(self.loss_scale.gradients(tape, loss, self.weights))
        return mean_over_replicas(tape.gradient(loss, self.weights))

    def update(self, gradients: list[tf.Tensor | None], rate: tf.Tensor, *, checked: bool = False) -> None:
        if self.loss_scale and not checked:  # it comes back here unless the gradients have overflowed
            self.loss_scale.unless_overflow(gradients, lambda: self.update(gradients, rate, checked=True))
            return
        if self.recipe.clip_norm:
            gradients = optim.clip_by_norm(gradients, self.recipe.clip_norm)
        self.optimizer.apply(gradients, self.weights, rate)
        if self.average:
            self.average.update(self.weights)


def measures(returned: object, targets: tf.Tensor) -> dict[str, tf.Tensor]:
    """From what a step returns, its means over the whole batch."""
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise UserError("the recipe's step(learner, x, targets, rate, seed) must end in: return loss, logits")
    loss, logits = returned
    hits = tf.cast(tf.argmax(logits, -1) == tf.argmax(targets, -1), loss.dtype)
    return {"train_loss": loss, "train_accuracy": nn.batch_mean(hits[:, None])[0]}
