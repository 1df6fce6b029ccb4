"""Three convolutions and two dense layers: the default."""

from cnn_raw import nn, optim
from cnn_raw.recipes.recipe import Recipe


def model(classes: int) -> nn.Layer:
    layers: list[nn.Layer] = []
    for filters in (32, 64, 128):
        conv = nn.Conv2D(filters, bias=False, init=nn.truncated_normal(0.08))
        layers += [conv, nn.MaxPool(padding="SAME"), nn.ReLU()]
    return nn.Sequential(
        *layers, nn.Flatten(), nn.Dense(128), nn.ReLU(), nn.Dropout(0.3), nn.BatchNorm(), nn.Dense(classes)
    )


def optimizer() -> optim.Optimizer:
    return optim.Adam(epsilon=1e-8)


RAW = Recipe(model, optimizer, data="cifar10", val_fraction=0.2, batch_size=128, epochs=30)
