"""Unpadded convolutions on shifted and mirrored images, at a low rate, until validation stops improving."""

from functools import partial

from cnn_raw.nn import Conv2D, Dense, Dropout, Flatten, Layer, MaxPool, ReLU, Sequential
from cnn_raw.optim import inverse_time
from cnn_raw.recipes.recipe import Recipe


def model(classes: int) -> Layer:
    conv = partial(Conv2D, padding="VALID")
    return Sequential(
        conv(32), ReLU(), conv(64), ReLU(), MaxPool(), Dropout(0.25),
        conv(128), ReLU(), MaxPool(),
        conv(128), ReLU(), MaxPool(), Dropout(0.25),
        Flatten(), Dense(1024), ReLU(), Dropout(0.5), Dense(classes),
    )  # fmt: skip


AUGMENTED = Recipe(
    model,
    data="cifar10",
    val_fraction=0.1,
    shift=0.1,
    flip="random",
    learning_rate=1e-4,
    schedule=inverse_time(1e-6),
    batch_size=128,
    epochs=500,
    patience=25,
    min_delta=1e-6,
    seed=343,
)
