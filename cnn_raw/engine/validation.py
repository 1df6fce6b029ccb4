"""Scores a copy of the network after each epoch. That copy is what a run keeps.

Averaging the weights and refreshing batch norm change only the copy, so validation never steers training.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from cnn_raw import data, nn
from cnn_raw.engine.build import named_variables
from cnn_raw.engine.devices import Machine
from cnn_raw.engine.inference import Classifier, batch_rows
from cnn_raw.engine.probe import StandIn, rewire
from cnn_raw.engine.replicas import from_chief
from cnn_raw.engine.step import Learner
from cnn_raw.recipes import Recipe

ACCELERATE_FROM = 50  # batches in a run; fewer do not repay the start-up of the fast kernels


class Measuring(StandIn):
    """A batch norm that takes the batch's statistics while all around it, dropout too, is in inference."""

    def __call__(self, x: tf.Tensor, **options: Any) -> tf.Tensor:
        return self._layer(x, **{**options, "training": True})


class Validator:
    def __init__(
        self, recipe: Recipe, dataset: data.Dataset, classifier: Classifier, machine: Machine
    ) -> None:
        self.recipe, self.dataset, self.classifier, self.machine = recipe, dataset, classifier, machine
        self.variables = named_variables(classifier.model)
        size = min(max(recipe.batch_size, batch_rows(dataset.shape)), len(dataset.train))
        count = min(recipe.refresh_batches, len(dataset.train) // size)
        rng = np.random.default_rng([recipe.seed, *b"refresh"])
        self.refresh_rows = rng.choice(len(dataset.train), (count, size), replace=False)
        often = count * (recipe.epochs if dataset.val else 1) >= ACCELERATE_FROM
        self.refresh_batch = machine.compile(self.measure_statistics, accelerate=often)

    def validate(self, learner: Learner, epoch: int) -> dict[str, float | None]:
        """The loss and accuracy on the validation split, if there is one."""
        self.copy_weights(learner, averaged=True)
        if self.dataset.val or epoch == self.recipe.epochs:
            self.refresh()
        if not self.dataset.val:
            return {"val_loss": None, "val_accuracy": None}
        loss, accuracy = from_chief(self.machine.strategy, self.classifier.score(self.dataset.val)[:2])
        return {"val_loss": loss, "val_accuracy": accuracy}

    def copy_weights(self, learner: Learner, *, averaged: bool) -> None:
        means = learner.average.means if averaged and learner.average else []
        mean_of = dict(zip(map(id, learner.weights), means, strict=False))
        for name, trained in named_variables(learner.model).items():
            self.variables[name].assign(mean_of.get(id(trained), trained))

    def refresh(self) -> None:
        """Sets batch norm's statistics to their mean over a few fixed, unaugmented training batches.

        On a short run, its moving averages lag behind the weights.
        """
        if any(isinstance(layer, nn.BatchNorm) for layer in self.classifier.model.submodules):
            for k, rows in enumerate(self.refresh_rows):  # a momentum of k / (k + 1) weighs all batches alike
                self.refresh_batch(tf.constant(self.dataset.train.take(rows)), tf.constant(k / (k + 1)))

    def measure_statistics(self, pixels: tf.Tensor, momentum: tf.Tensor) -> tf.Tensor:
        def measuring(old: Any, new: Any) -> Any:
            if not isinstance(old, nn.BatchNorm):
                return new
            vars(new)["momentum"] = momentum
            return Measuring(new)

        model = rewire(self.classifier.model, measuring)
        return model(self.classifier.normalize(pixels), training=False, seed=None)
