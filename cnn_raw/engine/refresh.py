"""Renews batch norm's statistics, whose moving averages lag behind the weights on a short run."""

from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from cnn_raw import data, nn
from cnn_raw.engine.devices import Machine
from cnn_raw.engine.inference import Classifier, batch_rows
from cnn_raw.engine.rewire import StandIn, rewire
from cnn_raw.recipes import Recipe

ACCELERATE_FROM = 50  # batches in a run; fewer do not repay the start-up of the fast kernels


class Measuring(StandIn):
    """A batch norm that takes the batch's statistics while all around it, dropout too, is in inference."""

    def __call__(self, x: tf.Tensor, **options: Any) -> tf.Tensor:
        return self._layer(x, **{**options, "training": True})


def refresh_batch(classifier: Classifier, pixels: tf.Tensor, momentum: tf.Tensor) -> tf.Tensor:
    def measuring(old: Any, new: Any) -> Any:
        if not isinstance(old, nn.BatchNorm):
            return new
        vars(new)["momentum"] = momentum
        return Measuring(new)

    return rewire(classifier.model, measuring)(classifier.normalize(pixels), training=False, seed=None)


class Refresher:
    """Sets each batch norm's statistics to their mean over a few fixed, unaugmented training batches."""

    def __init__(
        self, recipe: Recipe, dataset: data.Dataset, classifier: Classifier, machine: Machine
    ) -> None:
        self.split = dataset.train
        size = min(max(recipe.batch_size, batch_rows(dataset.shape)), len(self.split))
        count = min(recipe.refresh_batches, len(self.split) // size)
        if not any(isinstance(layer, nn.BatchNorm) for layer in classifier.model.submodules):
            count = 0
        rng = np.random.default_rng([recipe.seed, *b"refresh"])
        self.batches = rng.choice(len(self.split), (count, size), replace=False)
        often = count * (recipe.epochs if dataset.val else 1) >= ACCELERATE_FROM
        self.refresh = machine.compile(partial(refresh_batch, classifier), accelerate=often)

    def __call__(self) -> None:
        for k, rows in enumerate(self.batches):  # a momentum of k / (k + 1) weighs all batches alike
            self.refresh(tf.constant(self.split.take(rows)), tf.constant(k / (k + 1)))
