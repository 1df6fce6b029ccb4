"""A random search around a fast recipe's settings, on validation images. It never reads the test set.

    python scripts/search_settings.py fast_small [--trials 40] [--first 1000]

Each trial has a seed of its own, and takes every setting at a half of the recipe's, the same, or twice it.
One regression over all trials then gives each change's effect, so every trial informs every setting.
"""

import argparse
import tempfile
from functools import partial

import numpy as np

from cnn_raw import fit, preset
from cnn_raw.recipes import fast

SETTINGS = "learning_rate", "label_smoothing", "batch_size", "pad", "bias_rate"
FACTORS = 0.5, 1, 2


def trial(recipe, factors, seed):
    given = {name: getattr(recipe, name) * factors[name] for name in ("learning_rate", "label_smoothing")}
    given |= {name: int(getattr(recipe, name) * factors[name]) for name in ("batch_size", "pad")}
    optimizer = partial(fast.optimizer, bias_rate=60 * factors["bias_rate"])
    recipe = recipe.replace(**given, optimizer=optimizer, seed=seed, min_steps=0, layer_stats=False)
    with tempfile.TemporaryDirectory() as folder:
        run = fit(recipe.replace(val_fraction=0.1, split_seed=0), f"{folder}/run", quiet=True, test=False)
    return 100 * run.history[-1]["val_accuracy"]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("recipe")
    parser.add_argument("--trials", type=int, default=40)
    parser.add_argument("--first", type=int, default=1000, help="the first trial's seed")
    flags = parser.parse_args()
    rng, recipe = np.random.default_rng(flags.first), preset(flags.recipe)
    drawn = np.array([rng.permutation(np.resize(FACTORS, flags.trials)) for _ in SETTINGS]).T
    scores = []
    for seed, factors in enumerate(drawn.tolist(), flags.first):
        scores.append(trial(recipe, dict(zip(SETTINGS, factors, strict=True)), seed))
        print(f"seed {seed}, factors {factors}: {scores[-1]:.2f}%", flush=True)

    changes = [(k, factor) for k in range(len(SETTINGS)) for factor in FACTORS if factor != 1]
    design = np.array([np.ones(flags.trials), *(drawn[:, k] == factor for k, factor in changes)]).T
    effects, (squares,), *_ = np.linalg.lstsq(design, scores)
    errors = np.sqrt(squares / (flags.trials - len(effects)) * np.diag(np.linalg.inv(design.T @ design)))
    if not recipe.pad:
        print("This recipe does not pad, so those two rows show what chance alone does.")
    names = ["the recipe", *(f"{SETTINGS[k]} x {factor}" for k, factor in changes)]
    for name, effect, error in zip(names, effects, errors, strict=True):
        print(f"{name:24}{effect:+7.2f}, standard error {error:.2f}")


if __name__ == "__main__":
    main()
