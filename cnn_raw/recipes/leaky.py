"""Batch norm and leaky ReLU after each convolution, with an L2 penalty."""

from cnn_raw.nn import BatchNorm, Conv2D, Dense, Dropout, Flatten, Layer, LeakyReLU, MaxPool, ReLU, Sequential
from cnn_raw.recipes.recipe import Recipe


def model(classes: int) -> Layer:
    return Sequential(
        Conv2D(32), BatchNorm(), LeakyReLU(0.2), Dropout(0.2),
        Conv2D(32), BatchNorm(), LeakyReLU(0.2), MaxPool(), Dropout(0.2),
        Conv2D(64), BatchNorm(), LeakyReLU(0.2), MaxPool(), Dropout(0.2),
        Flatten(),
        Dense(512), BatchNorm(), ReLU(),
        Dense(128), BatchNorm(), ReLU(),
        Dense(classes),
    )  # fmt: skip


LEAKY = Recipe(model, data="cifar10", val_fraction=0.08, l2=1e-4, batch_size=32, epochs=15)
