"""The 20-layer ResNet of He and others, 2015 (arXiv 1512.03385, section 4.2), on a shorter schedule."""

import tensorflow as tf

from cnn_raw import nn, optim
from cnn_raw.recipes.recipe import Recipe


class Subsample(nn.Layer):
    """The paper's shortcut A, which has no weights: every second pixel, and as many zero channels again."""

    def __call__(self, x: tf.Tensor, *, training: bool, seed: nn.Seed | None = None) -> tf.Tensor:
        return tf.pad(x[:, ::2, ::2], [[0, 0], [0, 0], [0, 0], [0, x.shape[-1]]])


def conv(filters: int, stride: int = 1) -> list[nn.Layer]:
    # Under a stride, "SAME" would centre the filters on other pixels than the shortcut takes.
    padding = 1 if stride > 1 else "SAME"
    layer = nn.Conv2D(filters, stride=stride, padding=padding, bias=False, init=nn.he_normal)
    return [layer, nn.BatchNorm(0.9, 1e-5)]


def block(filters: int, stride: int) -> list[nn.Layer]:
    shortcut = Subsample() if stride > 1 else None
    return [nn.Residual(*conv(filters, stride), nn.ReLU(), *conv(filters), shortcut=shortcut), nn.ReLU()]


def model(classes: int, blocks: int = 3) -> nn.Layer:
    """6 * blocks + 2 layers with weights: 5, 7, 9 and 18 blocks give the paper's deeper networks."""
    layers = [*conv(16), nn.ReLU()]
    for filters, stride in ((16, 1), (32, 2), (64, 2)):
        for k in range(blocks):
            layers += block(filters, 1 if k else stride)
    return nn.Sequential(*layers, nn.GlobalAvgPool(), nn.Dense(classes))


def optimizer() -> optim.Optimizer:
    return optim.SGD(0.9, nesterov=True, weight_decay=5e-4, coupled=True, decay_vectors=False)


RESNET20 = Recipe(
    model,
    optimizer,
    data="cifar10",
    val_fraction=0.02,
    select="last",  # 1,000 validation images are too few to choose among the last epochs
    normalize="standard",
    epochs=60,
    batch_size=128,
    learning_rate=0.2,
    schedule="cosine",
    warmup=0.05,
    label_smoothing=0.1,
    pad=4,
    flip="auto",
)
