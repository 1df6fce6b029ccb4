"""For your own photos: a new head on a network with published weights."""

import math
from functools import partial

import numpy as np
import tensorflow as tf

from cnn_raw import data, nn, optim, pretrained
from cnn_raw.recipes.kinds import Suggested
from cnn_raw.recipes.recipe import Recipe

BACKBONE = "timm/convnext_atto.d2_in1k"


class Features(nn.Sequential):
    """A backbone's own features, and the mean and maximum of each channel of its last two stages.

    The earlier stage knows less of ImageNet's classes and more of shapes and textures. A maximum keeps a
    small thing that a mean would dilute.
    """

    def build(self, x: tf.Tensor, rng: np.random.Generator) -> None:
        super().build(x[:, :32, :32], rng)  # no weight depends on the size, and a corner is quicker

    def __call__(self, x: tf.Tensor, *, training: bool, seed: nn.Seed | None = None) -> tf.Tensor:
        outputs = []
        for position, layer in enumerate(self.layers):
            outputs.append(x := layer(x, training=training, seed=nn.child_seed(seed, position)))
        *_, third, fourth, own = outputs
        pooled = [pool(y, [1, 2]) for y in (third, fourth) for pool in (tf.reduce_mean, tf.reduce_max)]
        return tf.concat([own, *pooled], -1)


class Head(nn.Dense):
    """A dense layer on standardized features, scaled so that one learning rate suits any backbone and data.

    Their length is about 3 for 10 classes. It grows with the classes, as each then has less of the gradient.
    """

    def build(self, x: tf.Tensor, rng: np.random.Generator) -> None:
        with tf.name_scope("head"):  # by which the optimizer knows its weights
            super().build(x, rng)

    def __call__(self, x: tf.Tensor, *, training: bool, seed: nn.Seed | None = None) -> tf.Tensor:
        length = 3 * (self.units / 10) ** (1 / 3)
        return super().__call__(x * (length / math.sqrt(x.shape[-1])), training=training)


def model(classes: int, *, backbone: str, unfreeze: bool) -> nn.Layer:
    features = Features(*pretrained.load(backbone, classes).layers[:-1])
    head = Head(classes, init=nn.truncated_normal(0.01))
    return nn.Sequential(features if unfreeze else nn.Frozen(features), nn.BatchNorm(0.9, scale=False), head)


def optimizer() -> optim.Optimizer:
    """The head learns before the backbone has moved far. An untrained head would spoil the features."""
    return optim.Groups(
        optim.Group(lambda w: "head/" in w.name, optim.SGD(0.9, nesterov=True)),
        optim.Group(lambda w: True, optim.Adam(), rate=4e-4),
    )


def input_of(backbone: str) -> tuple[tuple[int, ...], data.Normalizer]:
    """The image size and the normalizer. The default's are written out, so it is fetched only if used."""
    if backbone == BACKBONE:
        return (224, 224), data.Standard([123.675, 116.28, 103.53], [58.395, 57.12, 57.375])
    net = pretrained.load(backbone, classes=2)
    return net.image_size, net.normalizer


def make(backbone: str = BACKBONE, unfreeze: bool = False) -> Recipe:
    """`backbone` is a name or a folder, as `pretrained.load` takes. `unfreeze` trains its weights too."""
    image_size, normalizer = input_of(backbone)
    recipe = Recipe(
        partial(model, backbone=backbone, unfreeze=unfreeze),
        optimizer,
        image_size=image_size,
        keep_proportions=True,
        normalize=normalizer,
        val_fraction=None,
        select="last",  # a few dozen validation photos are too few to choose an epoch by
        epochs=Suggested(8),
        batch_size=64,
        min_steps=40,  # the head has no decay: so short a run keeps its weights small
        learning_rate=1.0,
        schedule="linear",
        layer_stats=unfreeze,
    )
    if not unfreeze:
        return recipe
    return recipe.replace(
        epochs=Suggested(3), batch_size=32, min_steps=80, learning_rate=0.5, warmup=0.2, flip="auto"
    )


FINETUNE = make
