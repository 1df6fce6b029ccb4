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
    head = nn.Dense(classes, bias=False, init=nn.truncated_normal(0.1))
    return nn.Sequential(*layers, nn.GlobalMaxPool(), head, nn.Scale(0.1))


def optimizer(bias_rate: float = 60) -> optim.Optimizer:
    """Adam takes the head and any weight that you add: its step ignores the gradient's scale."""
    return optim.Groups(
        optim.Group(lambda w: w.shape.rank == 4, optim.Muon(0.6)),
        optim.Group(lambda w: "batch_norm/beta" in w.name, optim.SGD(0.85, nesterov=True), rate=bias_rate),
        optim.Group(lambda w: True, optim.Adam(0.8, 0.95), rate=0.05),
    )


FAST_SMALL = Recipe(
    partial(model, stride=2, widths=(48, 128)),
    optimizer,
    data="cifar10",
    val_fraction=0.0,
    normalize="standard",
    epochs=2,
    batch_size=250,
    min_steps=400,
    learning_rate=0.2,
    schedule="linear",
    label_smoothing=0.15,
    flip="auto",
    refresh_batches=0,  # a momentum of 0.6 keeps batch norm's statistics fresh
)
FAST_DIGITS = FAST_SMALL.replace(
    model=partial(model, stride=2, widths=(32, 64)),
    data="mnist",
    epochs=4,
    learning_rate=0.12,
    label_smoothing=0.3,
    pad=1,
)
FAST = FAST_SMALL.replace(
    model=partial(model, stride=1, widths=(32, 128, 256)),
    epochs=6,
    min_steps=600,
    learning_rate=0.13,
    pad=1,
    resize=(0.75, 0.75, 1),
)
FAST_LARGE = FAST.replace(
    model=partial(model, stride=1, widths=(64, 256, 256)),
    epochs=12,
    batch_size=500,
    min_steps=800,
    learning_rate=0.15,
    pad=2,
    resize=(0.75, 0.75, 0.875, 1, 1, 1),
    tta=True,
)
