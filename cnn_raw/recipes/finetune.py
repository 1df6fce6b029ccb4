"""For your own photos: a new head on a network with published weights."""

from functools import partial

from cnn_raw import nn, optim, pretrained
from cnn_raw.recipes.kinds import Suggested
from cnn_raw.recipes.recipe import Recipe


def model(classes: int, *, backbone: str, unfreeze: bool) -> nn.Layer:
    *body, head = pretrained.load(backbone, classes).layers
    return nn.Sequential((nn.Sequential if unfreeze else nn.Frozen)(*body), head)


def optimizer() -> optim.Optimizer:
    return optim.Groups(
        optim.Group(lambda w: w.shape.rank == 2, optim.Adam()),
        optim.Group(lambda w: True, optim.Adam(), rate=0.02),
    )


def make(backbone: str = "timm/convnext_atto.d2_in1k", unfreeze: bool = False) -> Recipe:
    net = pretrained.load(backbone, classes=2)
    return Recipe(
        partial(model, backbone=backbone, unfreeze=unfreeze),
        optimizer,
        image_size=net.image_size,
        keep_proportions=True,
        normalize=net.normalizer,
        val_fraction=None,
        select="last",
        epochs=Suggested(10),
        batch_size=Suggested(32),
        min_steps=100,
        learning_rate=3e-3,
        schedule="cosine",
    )


FINETUNE = make
