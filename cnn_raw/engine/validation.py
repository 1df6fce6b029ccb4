"""Scores a copy of the network after each epoch. That copy is what a run keeps.

Averaging the weights and refreshing batch norm change only the copy, so validation never steers training.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from cnn_raw import data, nn
from cnn_raw.engine import checkpoint
from cnn_raw.engine.build import made_up_images, named_variables
from cnn_raw.engine.devices import HOST
from cnn_raw.engine.frozen_front import FrozenFront
from cnn_raw.engine.inference import Classifier, batch_rows
from cnn_raw.engine.probe import intercepted, rewired, trace_layers, unchanged
from cnn_raw.engine.replicas import from_chief
from cnn_raw.engine.state import require_no_gradient
from cnn_raw.engine.step import Learner
from cnn_raw.errors import UserError


class Validator:
    """`classifier` holds a second network like the learner's, and `front` may stand in for it."""

    def __init__(
        self, learner: Learner, classifier: Classifier, front: FrozenFront | None, dataset: data.Dataset
    ) -> None:
        recipe = self.recipe = learner.recipe
        self.learner, self.dataset, self.machine = learner, dataset, classifier.machine
        self.classifier, self.front = classifier, front
        self.variables, self.trained = named_variables(classifier.model), learner.model_variables()
        size = min(max(recipe.batch_size, batch_rows(dataset.shape)), len(dataset.train))
        count = min(recipe.refresh_batches, len(dataset.train) // size)
        rng = np.random.default_rng([recipe.seed, *b"refresh"])
        self.refresh_rows = rng.choice(len(dataset.train), (count, size), replace=False)
        self.refreshers: dict[frozenset[int], Callable] = {}  # compiled, for each set of batch norms
        self.copied = list(self.trained)  # by `copy_weights`
        self.require_true_copy()
        self.scorer = self.front or self.classifier  # its model takes the step's x
        behind = {*map(id, self.scorer.model.variables)}  # a front never changes, so one copy of it serves
        self.copied = [name for name, v in self.variables.items() if id(v) in behind]
        self.note_statistics()

    def validate(self) -> dict[str, float | None]:
        """The loss, the accuracy and the recipe's own metrics on the validation split, if there is one."""
        recipe, split = self.recipe, self.dataset.val
        self.copy_weights(averaged=True)
        self.refresh()
        if not split:
            return {"val_loss": None, "val_accuracy": None}
        scored = self.scorer.score(split)
        means = {"loss": scored.loss, "accuracy": scored.accuracy}
        if recipe.metrics:
            means |= self.classifier.own_metrics(recipe.metrics, split)
        values = from_chief(self.machine.strategy, list(means.values()))
        return {f"val_{name}": value for name, value in zip(means, values, strict=True)}

    def save(self, name: str) -> dict[str, bytes]:
        """The copy's variables, and its answers, by which a later change in the math will show."""
        answers = checkpoint.array_file(self.classifier.answers())
        return checkpoint.save(name, self.variables) | {f"{name}.logits.npy": answers}

    def copy_weights(self, *, averaged: bool) -> None:
        learner = self.learner
        means = learner.average.means if averaged and learner.average else []
        mean_of = dict(zip(map(id, learner.weights), means, strict=False))
        for name in self.copied:
            self.variables[name].assign(mean_of.get(id(self.trained[name]), self.trained[name]))

    def require_true_copy(self) -> None:
        """The variables must be all that makes the network: nothing else is copied, or saved."""
        original = copy.copy(self.classifier)
        original.model = self.learner.model
        with unchanged(original.model.non_trainable_variables), tf.device(HOST), tf.GradientTape() as tape:
            logits = original.infer(tf.constant(made_up_images(original.shape)))
        forgotten = self.learner.forgotten(tape)
        require_no_gradient(forgotten, tape.gradient(logits, forgotten) if forgotten else [])
        if checkpoint.layout(self.variables) == checkpoint.layout(self.trained):
            self.copy_weights(averaged=False)
            if self.recipe.format_1 or not self.classifier.differs_from(logits.numpy()).any():
                return
        raise UserError(
            f"{first_difference(self.classifier, original)} comes out otherwise each time that it is built, "
            "so the run could not be opened again. What a layer takes from the sample batch, or draws at "
            "random, belongs in a tf.Variable with trainable=False"
        )

    def note_statistics(self) -> None:
        """Only a batch norm whose statistics training moves from here on is refreshed."""
        model = self.front.behind(self.learner.model) if self.front else self.learner.model
        pairs = zip(model.submodules, self.scorer.model.submodules, strict=True)
        self.norms = [
            (norm, norm.mean.numpy(), twin) for norm, twin in pairs if isinstance(norm, nn.BatchNorm)
        ]

    def refresh(self) -> None:
        """Sets batch norm's statistics to their mean over a few fixed, unaugmented training batches.

        On a short run, its moving averages lag behind the weights.
        """
        moved = frozenset(id(twin) for norm, mean, twin in self.norms if (norm.mean.numpy() != mean).any())
        if moved and moved not in self.refreshers:
            self.refreshers[moved] = self.machine.compile(partial(self.measure, moved), accelerate=True)
        for k, rows in enumerate(self.refresh_rows if moved else ()):
            momentum = tf.constant(k / (k + 1))  # weighs all batches alike
            self.refreshers[moved](tf.constant(self.scorer.inputs(self.dataset.train.subset(rows))), momentum)

    def measure(self, norms: frozenset[int], pixels: tf.Tensor, momentum: tf.Tensor) -> tf.Tensor:
        """These batch norms take the batch's statistics, while all else, dropout too, is in inference."""

        def measuring(original: Any, twin: Any) -> Any:
            if id(original) not in norms:
                return twin
            vars(twin)["momentum"] = momentum
            return intercepted(twin, lambda call, x, **options: call(x, **options | {"training": True}))

        with rewired(self.scorer.model, measuring) as model:
            return model(self.scorer.normalize(pixels), training=False, seed=None)


def first_difference(a: Classifier, b: Classifier) -> str:
    """The first layer at which two networks part."""
    x = a.normalize(made_up_images(a.shape))
    for one, other in zip(*(trace_layers(c.model, x, training=False)[1] for c in (a, b)), strict=False):
        if not np.array_equal(one.output, other.output):
            return f"layer {one.name}"
    return "the model"
