"""Frozen layers at the start of a network are computed once for each image, not once an epoch.

That holds if every epoch shows the same pixels to the default step: with no augmentation, and no `resize`.
"""

import dataclasses
import itertools
from concurrent.futures import Executor, Future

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
        self.coming: dict[int, tuple[Future, int]] = {}  # likewise: a part under way, and the row there
        self.weights_then: list[tuple[tf.Variable, np.ndarray]] = []  # when those were started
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

    def outputs(self, split: data.Split) -> np.ndarray:
        return self.front.logits(split, size=batch_rows(split.shape))

    def work_ahead(self, splits: list[data.Split], thread: Executor) -> None:
        """Starts on these images, while Python, on one core, sets up the rest of the run."""
        self.weights_then = [(v, v.numpy()) for v in self.front.model.variables]
        for split in splits:
            for start in range(0, len(split), size := 4 * batch_rows(split.shape)):
                future = thread.submit(self.outputs, part := split.subset(slice(start, start + size)))
                self.coming |= {image: (future, k) for k, image in enumerate(part.hashes().tolist())}

    def has_its_first_weights(self) -> bool:
        """Not if the training data or a second `build` has given it others."""
        pairs = zip(self.front.model.variables, self.weights_then, strict=False)
        return all(v is then and np.array_equal(v, value) for v, (then, value) in pairs)

    def remember(self, split: data.Split) -> list[int]:
        """Computes the outputs that are missing. Returns the images' hashes."""
        if self.coming and not (self.remembered or self.has_its_first_weights()):
            while self.coming:
                self.coming.popitem()[1][0].cancel()
        hashes = split.hashes().tolist()
        for image in self.coming.keys() & hashes:
            future, row = self.coming.pop(image)
            self.remembered[image] = future.result()[row]
        if new := [k for k, image in enumerate(hashes) if image not in self.remembered]:
            self.remembered.update(
                zip((hashes[k] for k in new), self.outputs(split.subset(new)), strict=True)
            )
        return hashes


def frozen_front(
    recipe: Recipe, dataset: data.Dataset, whole: Classifier, thread: Executor | None
) -> FrozenFront | None:
    """None where it does not apply, or its outputs would not fit into memory. Given a thread, it starts."""
    layers = whole.model.layers if type(whole.model) is nn.Sequential else []
    depth = len(list(itertools.takewhile(lambda layer: type(layer) is nn.Frozen, layers)))
    still = data.Augmentation()
    augmented = any(getattr(recipe, f.name) != getattr(still, f.name) for f in dataclasses.fields(still))
    if not depth or augmented or recipe.augment or recipe.step or recipe.resize != (1,):
        return None
    front = FrozenFront(whole, depth)
    splits = [split for split in (dataset.train, dataset.val, dataset.test) if split]
    output = front.front.infer(dataset.train.take([0]))
    if not tf.is_tensor(output) or sum(map(len, splits)) * output.numpy().nbytes > MOST_BYTES:
        return None
    if thread and whole.machine.fast:
        front.work_ahead(splits, thread)
    return front
