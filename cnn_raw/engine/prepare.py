"""The data of a run."""

from dataclasses import replace
from pathlib import Path

from cnn_raw import data
from cnn_raw.data.named import NAMED
from cnn_raw.recipes import Recipe


def load_splits(recipe: Recipe, dataset: data.Dataset | None = None) -> data.Dataset:
    """The recipe's training, validation and test images. `dataset` stands in for reading `recipe.data`."""
    if dataset is None:
        dataset = data.load_dataset(recipe.data, image_size=recipe.image_size, skip_bad=recipe.skip_bad)
    if not dataset.class_names:
        dataset = replace(dataset, class_names=tuple(map(str, range(dataset.train.labels.max() + 1))))
    seed = recipe.seed if recipe.split_seed is None else recipe.split_seed
    return data.split_dataset(dataset, val_fraction=recipe.val_fraction, seed=seed, limit=recipe.limit)


def anchored(source: str) -> str:
    """A data name as it is, and a path in a form that holds from any working folder."""
    path = Path(source).expanduser()
    return source if source in (*NAMED, "digits") or not path.exists() else str(path.absolute())
