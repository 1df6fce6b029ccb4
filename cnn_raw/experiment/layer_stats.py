"""How each layer is doing, measured at the middle step of every epoch."""

import math
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from cnn_raw.engine.feed import Batch
from cnn_raw.engine.frozen_front import Skipped
from cnn_raw.engine.loop import Trainer
from cnn_raw.engine.probe import trace_gradients, unchanged
from cnn_raw.nn.layer import held_variables

IMAGES = 32
COMPILE_FROM = 5  # epochs; fewer do not repay a trace


def root_mean_square(x: tf.Tensor) -> tf.Tensor:
    return tf.sqrt(2 * tf.nn.l2_loss(x) / x.shape.num_elements())


def dead_share(y: tf.Tensor) -> tf.Tensor:
    """The share of channels that give one value for every image and position."""
    units = tf.reshape(y, [-1, y.shape[-1]])
    return tf.reduce_mean(tf.cast(tf.reduce_max(units, 0) == tf.reduce_min(units, 0), y.dtype))


class LayerStats:
    def __init__(self, trainer: Trainer) -> None:
        self.trainer, trained = trainer, {*map(id, trainer.learner.weights)}
        self.trained = {name: v for name, v in trainer.learner.model_variables().items() if id(v) in trained}
        self.weights = list(self.trained.values())
        self.layers: list[tuple[str, list[int]]] = []  # each layer's name, and the places of its weights
        # Measuring must not steer training, and a loss may keep state, as class centres are.
        self.changeable = [v for v, _ in held_variables(trainer.learner.example_loss)]
        often = trainer.recipe.epochs >= COMPILE_FROM
        self.measure = trainer.machine.compile(self.probe) if often else self.probe

    def weights_if_due(self, step: int) -> list[np.ndarray]:
        """A copy of the weights before a step that is to be measured; else nothing."""
        steps = self.trainer.feed.steps_per_epoch
        due = self.trainer.recipe.layer_stats and step % steps == (steps - 1) // 2
        return [w.numpy() for w in self.weights] if due else []

    def probe(self, x: tf.Tensor, targets: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        """[layers, 3]. It runs on the classifier's copy, whose moving statistics may be spoilt."""
        places = {id(self.trainer.validator.variables[name]): k for k, name in enumerate(self.trained)}
        loss = partial(self.trainer.learner.loss, targets=targets)
        calls = trace_gradients(self.trainer.validator.scorer.model, x, loss, training=True, seed=seed)
        calls = [
            (call, g) for call, g in calls if call.output.shape.rank and not isinstance(call.layer, Skipped)
        ]
        self.layers = [
            (call.name, [places[id(w)] for w in call.layer.variables if id(w) in places]) for call, _ in calls
        ]
        rows = [[root_mean_square(c.output), root_mean_square(g), dead_share(c.output)] for c, g in calls]
        return tf.stack([[tf.cast(value, tf.float32) for value in row] for row in rows])

    def rows(self, epoch: int, batch: Batch, before: list[np.ndarray]) -> list[dict[str, Any]]:
        """Rows of layers.jsonl. The update ratio is |the step's change in a layer's weights| / |weights|."""
        self.trainer.validator.copy_weights(averaged=False)
        with unchanged(self.changeable):
            values = self.measure(batch.x[:IMAGES], batch.targets[:IMAGES], batch.seed).numpy().tolist()
        with np.errstate(all="ignore"):  # the loop reports weights that are not finite
            pairs = zip(before, self.weights, strict=True)
            squares = np.array([[np.square(w.numpy() - old).sum(), np.square(old).sum()] for old, w in pairs])
            ratios = [float(np.sqrt(np.divide(*squares[places].sum(0)))) for _, places in self.layers]
        names = ("activation_norm", "gradient_norm", "dead_units", "update_ratio")
        return [
            {"epoch": epoch, "layer": layer}
            | {name: v if math.isfinite(v) else None for name, v in zip(names, [*row, ratio], strict=True)}
            for (layer, _), row, ratio in zip(self.layers, values, ratios, strict=True)
        ]
