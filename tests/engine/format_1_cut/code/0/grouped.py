from cnn_raw import Recipe, nn, optim


def net(classes):
    layers = nn.Conv2D(4), nn.BatchNorm(0.6), nn.ReLU(), nn.Dropout(0.2), nn.GlobalAvgPool()
    return nn.Sequential(*layers, nn.Dense(classes))


def optimizer():
    return optim.Groups(
        optim.Group(lambda w: w.shape.rank == 4, optim.Muon(weight_decay=5e-4)),
        optim.Group(lambda w: w.shape.rank == 2, optim.Adam()),
        optim.Group(lambda w: True, optim.SGD(0.9), rate=2),
    )


RECIPE = Recipe(net, optimizer, schedule="cosine", learning_rate=0.02, weight_decay=0.1, average=0.8)
RECIPE = RECIPE.replace(val_fraction=0.25, batch_size=17, epochs=3, shift=0.2)
