"""Nine unpadded convolutions and a global average: no dense layer."""

from cnn_raw.nn import BatchNorm, Conv2D, GlobalAvgPool, Layer, ReLU, Sequential
from cnn_raw.recipes.recipe import Recipe


def model(classes: int) -> Layer:
    layers: list[Layer] = []
    for filters in (128, 64, 50, 52, 64, 32, 27, 15, classes):
        layers += [Conv2D(filters, padding="VALID"), ReLU(), BatchNorm()]
    return Sequential(*layers, GlobalAvgPool())


ALL_CONV = Recipe(model, data="mnist", val_fraction=0.1, batch_size=32, epochs=40, seed=3)
