"""From pixels to logits and probabilities."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from cnn_raw import data, nn
from cnn_raw.engine.devices import Machine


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

    def __init__(self, model: nn.Layer, normalize: data.Normalizer, machine: Machine, mirror: bool) -> None:
        self.model, self.normalize, self.mirror, self.overlap = model, normalize, mirror, machine.fast
        self.forward = machine.compile(
            lambda pixels: model(normalize(pixels), training=False, seed=None), accelerate=True
        )

    def logits(self, split: data.Split, *, tta: bool = False, size: int | None = None) -> np.ndarray:
        """[N, classes]. With `tta`, the mean over several views of each image."""
        size = size or padded_rows(split)

        def batch(start: int) -> np.ndarray:
            # The last image fills the last batch up, so that one graph serves all.
            pixels = tf.constant(split.take(np.minimum(np.arange(start, start + size), len(split) - 1)))
            if not tta:
                return self.forward(pixels).numpy()
            return np.mean([self.forward(view).numpy() for view in data.views(pixels, self.mirror)], 0)

        first, rest = batch(0), range(size, len(split), size)  # the first traces the graph, so it runs alone
        if not (self.overlap and rest):
            return np.concatenate([first, *map(batch, rest)])[: len(split)]
        with ThreadPoolExecutor(2) as threads:  # a second batch fills the cores while one starts or ends
            return np.concatenate([first, *threads.map(batch, rest)])[: len(split)]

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
