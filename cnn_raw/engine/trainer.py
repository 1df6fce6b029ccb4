"""Puts together what a run trains with, and compiles its step."""

import math

import numpy as np
import tensorflow as tf

from cnn_raw import data, nn
from cnn_raw.engine.devices import Machine
from cnn_raw.engine.feed import Batch, Feed
from cnn_raw.engine.inference import Classifier
from cnn_raw.engine.network import build_model, named_variables, short_name
from cnn_raw.engine.refresh import Refresher
from cnn_raw.engine.replicas import from_chief, on_replicas
from cnn_raw.engine.step import Learner, train_step
from cnn_raw.engine.tailor import class_weights
from cnn_raw.errors import UserError
from cnn_raw.recipes import Recipe

SAMPLE_VALUES = 2**20  # in the batch that layers build from


class Trainer:
    """Holds two copies of the network: `learner` trains one, and `classifier` is validated and kept.

    Averaging and refreshing change only the second, so validation never alters the course of training.
    """

    def __init__(
        self, recipe: Recipe, dataset: data.Dataset, normalize: data.Normalizer, machine: Machine
    ) -> None:
        self.recipe, self.dataset, self.machine = recipe, dataset, machine
        self.feed = Feed(recipe, dataset, normalize, machine)
        classes = len(dataset.class_names)
        with tf.device(machine.device):
            sample = normalize(dataset.train.spread(max(SAMPLE_VALUES // math.prod(dataset.shape), 2)).images)
            kept = build_model(recipe, sample, classes)
            require_sizes(kept, sample[:1], self.feed.sizes)
            self.sums = tf.Variable(tf.zeros(3, tf.float64), trainable=False)  # epoch's loss, hits, images
        with machine.scope():
            self.learner = Learner(
                recipe, build_model(recipe, sample, classes), class_weights(recipe, dataset)
            )
        self.classifier = Classifier(kept, normalize, machine, mirror=recipe.flip != "none")
        self.refresh = Refresher(recipe, dataset, self.classifier, machine)
        self.trained, self.kept = named_variables(self.learner.model), named_variables(kept)
        self.state = {**self.trained, "sums": self.sums}  # everything that a step changes
        for part in ("optimizer", "average", "loss_scale"):
            variables = getattr(getattr(self.learner, part), "variables", ())
            self.state |= {f"{part} {k}/{short_name(v)}": v for k, v in enumerate(variables)}
        # A short last batch comes once an epoch, which does not repay the start-up of the fast kernels.
        self.full_step = machine.compile(self.learn, accelerate=True)
        self.short_step = machine.compile(self.learn)

    def step(self, batch: Batch) -> None:
        """Returns nothing, so that the host need not wait for the device."""
        full = batch.x.shape[0] >= min(self.recipe.batch_size, len(self.dataset.train))
        (self.full_step if full else self.short_step)(*batch)

    def learn(self, x: tf.Tensor, targets: tf.Tensor, rate: tf.Tensor, seed: nn.Seed) -> tf.Tensor:
        strategy = self.machine.strategy
        step = on_replicas(strategy, self.measured_step) if strategy else self.measured_step
        means = step(x, targets, rate, seed)
        self.sums.assign_add(x.shape[0] * tf.cast(means, tf.float64))
        return means

    def measured_step(self, x: tf.Tensor, targets: tf.Tensor, rate: tf.Tensor, seed: nn.Seed) -> tf.Tensor:
        """Takes the step. Returns the whole batch's loss and accuracy, and 1."""
        outputs = (self.recipe.step or train_step)(self.learner, x, targets, rate, seed)
        if not isinstance(outputs, tuple | list) or len(outputs) != 2:
            raise UserError(
                "the recipe's step(learner, x, targets, rate, seed) must end in: return loss, logits"
            )
        loss, logits = outputs
        hits = tf.cast(tf.argmax(logits, -1) == tf.argmax(targets, -1), loss.dtype)
        return tf.stack([loss, nn.batch_mean(hits[:, None])[0], 1])

    def is_finite(self) -> bool:
        """Waits for the device."""
        return all(np.isfinite(v.numpy()).all() for v in (self.sums, *self.trained.values()))

    def end_epoch(self) -> tuple[float, float]:
        """The mean loss and accuracy of the epoch's steps."""
        loss, hits, images = self.sums.numpy().tolist()
        self.sums.assign(tf.zeros_like(self.sums))
        return loss / images, hits / images

    def copy_weights(self, *, averaged: bool) -> None:
        """Brings the classifier up to date."""
        for kept, trained in zip(self.kept.values(), self.trained.values(), strict=True):
            kept.assign(trained)
        if averaged and self.learner.average:
            for kept, mean in zip(
                (v for v in self.kept.values() if v.trainable), self.learner.average.means, strict=True
            ):
                kept.assign(mean)

    def validate(self, *, last: bool) -> list[float] | list[None]:
        """The loss and accuracy on the validation split, if there is one."""
        self.copy_weights(averaged=True)
        if self.dataset.val or last:
            self.refresh()
        if not self.dataset.val:
            return [None, None]
        return from_chief(self.machine.strategy, self.classifier.score(self.dataset.val))


def require_sizes(model: nn.Layer, x: tf.Tensor, sizes: list[tuple[int, int]]) -> None:
    """Refuses, before training, a size in `resize` that the network cannot take."""
    for height, width in set(sizes) - {tuple(x.shape[1:3])}:
        try:
            fits = np.isfinite(model(tf.image.resize(x, (height, width)), training=False, seed=None)).all()
        except (tf.errors.OpError, ValueError):
            fits = False
        if not fits:
            raise UserError(
                f"resize gives {height}x{width} images, which this network cannot take. Use larger factors, "
                "and a global pool in place of Flatten; or --resize 1"
            )
