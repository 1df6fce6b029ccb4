"""The data of a run."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from cnn_raw import data
from cnn_raw.data.load import needs_download
from cnn_raw.data.named import NAMED
from cnn_raw.errors import UserError
from cnn_raw.recipes import Recipe


def read_source(recipe: Recipe) -> data.Dataset:
    """All of the recipe's data, read with its settings and not yet split or limited."""
    return data.load_dataset(
        recipe.data,
        image_size=recipe.image_size,
        skip_bad=recipe.skip_bad,
        keep_proportions=recipe.keep_proportions,
    )


def load_splits(recipe: Recipe, dataset: data.Dataset | None = None) -> data.Dataset:
    """The recipe's training, validation and test images. `dataset` stands in for reading `recipe.data`."""
    if dataset is None:
        dataset = read_source(recipe)
    if not dataset.class_names:
        dataset = replace(dataset, class_names=tuple(map(str, range(dataset.train.labels.max() + 1))))
    seed = recipe.seed if recipe.split_seed is None else recipe.split_seed
    return data.split_dataset(dataset, val_fraction=recipe.val_fraction, seed=seed, limit=recipe.limit)


def anchored(source: str) -> str:
    """A data name as it is, and a path in a form that holds from any working folder."""
    path = Path(source).expanduser()
    return source if source in (*NAMED, "digits") or not path.exists() else str(path.absolute())


def data_record(dataset: data.Dataset) -> dict[str, Any]:
    """What run.json keeps of the data, so that later files can be read as the training images were."""
    return {
        "input_shape": list(dataset.shape),
        "class_names": list(dataset.class_names),
        "framing": data.Framing.fit(dataset.train).state(),
        "fingerprint": dataset.fingerprint(),
    }


def introduction(dataset: data.Dataset) -> list[str]:
    """The lines in which `train` shows how it understood the data."""
    splits = {"training": dataset.train, "validation": dataset.val, "test": dataset.test}
    counts = ", ".join(f"{len(split):,} {name}" for name, split in splits.items() if split)
    shape = "x".join(map(str, dataset.shape))
    return [f"data    {dataset.name}: {counts}; {shape}, {len(dataset.class_names)} classes"]


def is_at_hand(source: str) -> bool:
    """Whether the data can be read with no download."""
    return not needs_download(source)


def original_splits(
    recipe: Recipe, info: Mapping[str, Any], dataset: data.Dataset | None = None
) -> data.Dataset:
    """The splits that the run was trained on, from wherever the recipe says that they are now."""
    path = Path(recipe.data)
    if dataset is None and recipe.data == info["recipe"]["data"] and path.is_absolute() and not path.exists():
        raise UserError(f"the run's data is no longer at {path}. Give its new place as --data")
    dataset = load_splits(recipe, dataset)
    if dataset.fingerprint() != info["fingerprint"]:
        raise UserError(
            f"the data in {dataset.name} is not what the run was trained on. Give the original as --data, "
            "or start a new run"
        )
    return dataset


def inputs_for(paths: Sequence[Path | str], recipe: Recipe, info: Mapping[str, Any]) -> data.Inputs:
    """Images to classify, read as the run's own were."""
    shape, framing = tuple(info["input_shape"]), data.Framing(**info["framing"])
    return data.read_inputs(paths, shape, framing, recipe.keep_proportions)


def other_data(source: Path | str, recipe: Recipe, info: Mapping[str, Any]) -> data.Dataset:
    """Labelled images in a run's input shape and label numbers."""
    like = tuple(info["input_shape"]), tuple(info["class_names"])
    other = data.load_dataset(
        source, like=like, skip_bad=recipe.skip_bad, keep_proportions=recipe.keep_proportions
    )
    try:  # the run's own data, named again or moved, keeps the run's split
        own = load_splits(recipe, other) if other.train else other
    except UserError:
        return other
    return own if own.fingerprint() == info["fingerprint"] else other
