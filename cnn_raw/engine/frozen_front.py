"""Frozen layers at the start of a network are computed once for each image, not once an epoch.

That holds if every epoch shows the same pixels to the default step: with no augmentation, and no `resize`.
"""

import dataclasses
import itertools

import numpy as np
import tensorflow as tf

from cnn_raw import data, nn
from cnn_raw.engine.inference import Classifier, Scored, batch_rows
from cnn_raw.recipes import Recipe

MOST_BYTES = 2**31  # of outputs kept in memory


class Skipped(nn.Layer):
    """Stands where a Frozen was, so that the layers behind it keep their names and seeds."""

    def __call__(self, x: tf.Tensor, *, training: bool, seed: nn.Seed | None = None) -> tf.Tensor:
        return x


class FrozenFront(Classifier):
    """Classifies as `whole` does, from the remembered outputs of its first `depth` layers."""

    def __init__(self, whole: Classifier, depth: int) -> None:
        self.whole, self.depth = whole, depth
        self.remembered: dict[int, np.ndarray] = {}  # by the image's hash
        settings = whole.shape, whole.classes, whole.machine, whole.mirror
        self.front = Classifier(nn.Sequential(*whole.model.layers[:depth]), whole.normalize, *settings)
        super().__init__(self.behind(whole.model), tf.identity, *settings)

    def behind(self, model: nn.Layer) -> nn.Layer:
        """A view of the model that takes the front's output."""
        return nn.Sequential(*[Skipped()] * self.depth, *model.layers[self.depth :])

    def score(self, split: data.Split, *, tta: bool = False) -> Scored:
        if tta:  # the other views are not remembered
            return self.whole.score(split, tta=True)
        self.remember(split)  # all at once, so that the front gets full batches
        return super().score(split)

    def inputs(self, split: data.Split) -> np.ndarray:
        return np.stack([self.remembered[image] for image in self.remember(split)])

    def remember(self, split: data.Split) -> list[int]:
        """Computes the outputs that are missing. Returns the images' hashes."""
        hashes = split.hashes().tolist()
        if new := [k for k, image in enumerate(hashes) if image not in self.remembered]:
            outputs = self.front.logits(split.subset(new), size=batch_rows(split.shape))
            self.remembered.update(zip((hashes[k] for k in new), outputs, strict=True))
        return hashes


def frozen_front(recipe: Recipe, dataset: data.Dataset, whole: Classifier) -> FrozenFront | None:
    """None where it does not apply, or the outputs would not fit into memory."""
    layers = whole.model.layers if type(whole.model) is nn.Sequential else []
    depth = len(list(itertools.takewhile(lambda layer: type(layer) is nn.Frozen, layers)))
    still = data.Augmentation()
    augmented = any(getattr(recipe, f.name) != getattr(still, f.name) for f in dataclasses.fields(still))
    if not depth or augmented or recipe.augment or recipe.step or recipe.resize != (1,):
        return None
    front = FrozenFront(whole, depth)
    images = sum(len(split) for split in (dataset.train, dataset.val, dataset.test) if split)
    output = front.front.infer(dataset.train.take([0]))
    return front if tf.is_tensor(output) and images * output.numpy().nbytes <= MOST_BYTES else None
