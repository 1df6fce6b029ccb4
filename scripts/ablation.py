"""What each idea in `fast_small` is worth: trains it with one idea taken out at a time, on paired seeds."""

from functools import partial

from cnn_raw import nn, preset
from cnn_raw.analysis.trials import compare_recipes
from cnn_raw.recipes import fast

BASE = preset("fast_small").replace(seed=200)


def learned_stem(classes):
    _, *rest = BASE.model(classes).layers
    return nn.Sequential(nn.Conv2D(24, 2, stride=2, padding="VALID"), *rest)


def random_filters(classes):
    model = BASE.model(classes)
    for layer in model.layers:
        if isinstance(layer, nn.Conv2D):
            layer.init = nn.glorot_uniform
    return model


def adam_on_filters():
    groups = fast.optimizer()
    groups.selectors[0] = lambda w: False  # Muon's
    return groups


RECIPES = {
    "fast_small": BASE,
    "Adam on the filters": BASE.replace(optimizer=adam_on_filters),
    "a learned stem": BASE.replace(model=learned_stem),
    "Glorot filters": BASE.replace(model=random_filters),
    "a 1x rate on biases": BASE.replace(optimizer=partial(fast.optimizer, bias_rate=1)),
    "no label smoothing": BASE.replace(label_smoothing=0),
    "a random flip": BASE.replace(flip="random"),
}

if __name__ == "__main__":
    print(compare_recipes(RECIPES, seeds=2))
