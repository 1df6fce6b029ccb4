"""Stacked 3x3 convolutions in the manner of VGG, with batch norm after each ReLU."""

from cnn_raw.nn import BatchNorm, Conv2D, Dense, Dropout, Flatten, Layer, MaxPool, ReLU, Sequential
from cnn_raw.recipes.recipe import Recipe


def conv(filters: int) -> list[Layer]:
    return [Conv2D(filters), ReLU(), BatchNorm()]


def model(classes: int) -> Layer:
    return Sequential(
        *conv(32), *conv(32), MaxPool(), Dropout(0.25),
        *conv(64), *conv(64), MaxPool(), Dropout(0.25),
        *conv(128), MaxPool(), Dropout(0.4),
        Flatten(), Dense(256), ReLU(), Dense(classes),
    )  # fmt: skip


VGG = Recipe(model, data="cifar10", val_fraction=0.1, shift=0.1, flip="random", batch_size=100, epochs=20)
