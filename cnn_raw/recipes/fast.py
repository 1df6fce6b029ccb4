"""The fast recipes: Keller Jordan's airbench (arXiv 2404.00498) with Muon, cut down to suit a CPU."""

from functools import partial

from cnn_raw import nn, optim
from cnn_raw.recipes.recipe import Recipe


def model(classes: int, *, stride: int, widths: tuple[int, ...]) -> nn.Layer:
    conv = partial(nn.Conv2D, bias=False, init=nn.identity)
    norm = partial(nn.BatchNorm, 0.6, scale=False)
    layers: list[nn.Layer] = [nn.PatchWhitening(stride=stride), nn.ReLU()]
    for width in widths:
        layers += [conv(width), nn.MaxPool(), norm(), nn.SiLU(), conv(width), norm(), nn.SiLU()]
    head = nn.Dense(classes, bias=False, init=nn.truncated_normal(1.0))
    return nn.Sequential(*layers, nn.GlobalMaxPool(), head, nn.Scale(1 / widths[-1]))


def optimizer() -> optim.Optimizer:
    """The head's rate is large because its logits are scaled down."""
    return optim.Groups(
        optim.Group(lambda w: w.shape.rank == 4, optim.Muon(0.6)),
        optim.Group(lambda w: w.shape.rank == 2, optim.SGD(0.85, nesterov=True), rate=700),
        optim.Group(lambda w: True, optim.SGD(0.85, nesterov=True), rate=60),
    )


FAST_SMALL = Recipe(
    partial(model, stride=2, widths=(48, 128)),
    optimizer,
    schedule="linear",
    learning_rate=0.2,
    label_smoothing=0.15,
    normalize="standard",
    val_fraction=0.0,
    batch_size=250,
    epochs=2,
    min_steps=300,
    flip="auto",
    refresh_batches=0,
)
FAST_DIGITS = FAST_SMALL.replace(model=partial(model, stride=2, widths=(32, 64)), data="mnist", flip="none")
FAST = FAST_SMALL.replace(model=partial(model, stride=1, widths=(48, 128, 128)), epochs=4, min_steps=600)
FAST_LARGE = FAST.replace(
    model=partial(model, stride=1, widths=(64, 256, 256)), epochs=8, min_steps=800, pad=2, tta=True
)
