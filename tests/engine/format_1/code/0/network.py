from cnn_raw import Recipe, nn


def model(classes):
    return nn.Sequential(nn.Conv2D(4), nn.BatchNorm(), nn.ReLU(), nn.GlobalAvgPool(), nn.Dense(classes))


RECIPE = Recipe(model, data="digits", epochs=3, batch_size=16, learning_rate=0.1, val_fraction=0.25)
