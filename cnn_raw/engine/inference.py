"""From pixels to logits and probabilities."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from cnn_raw import data, nn
from cnn_raw.engine.build import made_up_images
from cnn_raw.engine.devices import HOST, Machine
from cnn_raw.engine.probe import unchanged
from cnn_raw.errors import UserError

ROUNDING = 1e-4  # of an image's largest logit: what another processor or version may change


def batch_rows(shape: tuple[int, ...]) -> int:
    """Images a batch: 128 small ones, and fewer as they grow."""
    return min(max(2**19 // (shape[0] * shape[1]), 2), 128)


def padded_rows(split: data.Split) -> int:
    """Each batch size costs a trace, so there are three: for one image, for a few, and for many."""
    return min(batch_rows(split.shape), 1 if len(split) == 1 else 32 if len(split) <= 64 else 128)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


class Scored(NamedTuple):
    loss: float  # the mean cross-entropy
    accuracy: float
    predicted: np.ndarray  # [N], each image's likeliest class
    confidence: np.ndarray  # [N], the probability of that class


class Classifier:
    """A model behind its normalizer. `mirror` lets test-time augmentation use mirror images."""

    def __init__(
        self,
        model: nn.Layer,
        normalize: Callable,
        shape: Sequence[int],
        classes: int,
        machine: Machine,
        mirror: bool,
    ) -> None:
        self.model, self.normalize, self.shape, self.classes = model, normalize, shape, classes
        self.machine, self.mirror = machine, mirror
        self.forward = machine.compile(self.infer, accelerate=True)
        self.compiled_metrics: dict[tuple[int, bool], Callable] = {}

    def inputs(self, split: data.Split) -> np.ndarray:
        """What `infer` takes for these images."""
        return split.images

    def infer(self, pixels: tf.Tensor) -> tf.Tensor:
        return self.model(self.normalize(pixels), training=False, seed=None)

    def logits(self, split: data.Split, *, tta: bool = False, size: int | None = None) -> np.ndarray:
        """[N, classes]. With `tta`, the mean over several views of each image."""
        size = size or padded_rows(split)
        size = size if self.machine.fast else max(size, 2)  # without AVX-512, oneDNN crawls on one image

        def batch(start: int) -> np.ndarray:
            # The last image fills the last batch up, so that one graph serves all.
            rows = np.minimum(np.arange(start, start + size), len(split) - 1)
            pixels = tf.constant(self.inputs(split.subset(rows)))
            if not tta:
                return self.forward(pixels).numpy()
            return np.mean([self.forward(view).numpy() for view in data.views(pixels, self.mirror)], 0)

        return np.concatenate([batch(start) for start in range(0, len(split), size)])[: len(split)]

    def score(self, split: data.Split, *, tta: bool = False) -> Scored:
        losses, predicted, confidence, size = [], [], [], 64 * batch_rows(split.shape)
        for start in range(0, len(split), size):  # [N, classes] would not fit when both are large
            part = split.subset(slice(start, start + size))
            with np.errstate(invalid="ignore"):  # the caller reports a loss that is not finite
                log_p = log_softmax(self.logits(part, tta=tta, size=padded_rows(split)))
            losses.append(-log_p[np.arange(len(part)), part.labels])
            predicted.append(log_p.argmax(1))
            confidence.append(np.exp(log_p.max(1)))
        loss, guesses = np.concatenate(losses).mean(), np.concatenate(predicted)
        return Scored(
            float(loss), float(np.mean(guesses == split.labels)), guesses, np.concatenate(confidence)
        )

    def own_metrics(self, metrics: Callable, split: data.Split) -> dict[str, float]:
        """The mean over the split of each value that metrics(model, x, targets) gives."""
        sums: dict[str, float] = {}
        size = batch_rows(split.shape)
        split = split.subset(np.random.default_rng(0).permutation(len(split)))  # it may be sorted by class
        with unchanged(self.model.variables):  # whatever the function does, the weights stay as scored
            for start in range(0, len(split), size):
                part = split.subset(slice(start, start + size))
                if (key := (id(metrics), len(part) == size)) not in self.compiled_metrics:
                    function = partial(self.own_means, metrics)
                    self.compiled_metrics[key] = self.machine.compile(function, accelerate=key[1])
                means = self.compiled_metrics[key](tf.constant(part.images), tf.constant(part.labels))
                for name, mean in means.items():
                    sums[name] = sums.get(name, 0) + len(part) * float(mean)
        return {name: total / len(split) for name, total in sums.items()}

    def own_means(self, metrics: Callable, pixels: tf.Tensor, labels: tf.Tensor) -> dict[str, tf.Tensor]:
        values = metrics(self.model, self.normalize(pixels), data.one_hot(labels, self.classes))
        if not isinstance(values, Mapping):
            raise UserError('the recipe\'s metrics(model, x, targets) must return {"name": [N] or scalar}')
        values = {name: tf.cast(value, tf.float64) for name, value in values.items()}
        for name, value in values.items():
            if name in ("loss", "accuracy") or value.shape not in ([], labels.shape):
                raise UserError(
                    f"the metric {name!r} must be [N] or a scalar, and not named loss or accuracy"
                )
        return {name: tf.reduce_mean(value) for name, value in values.items()}

    def answers(self) -> np.ndarray:
        """The logits of a few made-up images, by the plain formulas. They show any change in the math."""
        with unchanged(self.model.non_trainable_variables), tf.device(HOST):  # a GPU rounds too coarsely
            return self.infer(tf.constant(made_up_images(self.shape))).numpy()

    def differs_from(self, answers: np.ndarray) -> np.ndarray:
        """For each made-up image, whether its logits are now otherwise by more than rounding."""
        then, now = np.nan_to_num(answers, nan=1e30), np.nan_to_num(self.answers(), nan=1e30)
        with np.errstate(over="ignore"):
            error, allowed = np.abs(now - then).max(1), ROUNDING * np.abs(then).max(1).clip(0.1)
            if (error > allowed).any():  # a layer may draw random numbers in inference too
                allowed += 10 * np.abs(np.nan_to_num(self.answers(), nan=1e30) - now).max()
        return error > allowed
