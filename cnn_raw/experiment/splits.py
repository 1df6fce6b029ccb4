"""The data of a run, and other files read as that data was."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cnn_raw import data
from cnn_raw.data.readers.load import is_named, needs_download
from cnn_raw.errors import UserError
from cnn_raw.recipes import Recipe
from cnn_raw.text import printable, shorten

READING = ("skip_bad", "keep_proportions", "label_column", "layout")  # the fields that the readers take
MOST_CLASSES_SHOWN = 20


def settings_of(recipe: Recipe, info: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """How the recipe's data is read. A run of version 0.1, which kept no pixel range, keeps its rules."""
    settings = {name: getattr(recipe, name) for name in READING}
    return settings | ({"legacy": True, "layout": "plain"} if info and "pixel_range" not in info else {})


def pixels_of(info: Mapping[str, Any]) -> dict[str, Any]:
    """What gives any file the pixels that training would have given it."""
    pixel_range = info.get("pixel_range")
    return {"pixel_range": pixel_range and tuple(pixel_range), "framing": data.Framing(**info["framing"])}


def read_source(recipe: Recipe) -> data.Dataset:
    """All of the recipe's data, read with its settings and not yet split or limited."""
    return data.load_dataset(recipe.data, image_size=recipe.image_size, **settings_of(recipe))


def read_splits(recipe: Recipe, settings: Mapping[str, Any]) -> data.Dataset:
    read, split = (
        partial(data.load_dataset, recipe.data, image_size=recipe.image_size, **settings),
        partial(load_splits, recipe),
    )
    return read(choose=split) if recipe.limit else split(read())


def load_splits(recipe: Recipe, dataset: data.Dataset | None = None) -> data.Dataset:
    """The recipe's training, validation and test images. `dataset` stands in for reading `recipe.data`."""
    if dataset is None:
        return read_splits(recipe, settings_of(recipe))
    if not dataset.class_names:
        dataset = replace(dataset, class_names=tuple(map(str, range(dataset.train.labels.max() + 1))))
    seed = recipe.seed if recipe.split_seed is None else recipe.split_seed
    share = (0 if dataset.test else 0.2) if recipe.val_fraction is None else recipe.val_fraction
    return data.split_dataset(dataset, val_fraction=share, seed=seed, limit=recipe.limit)


def anchored(source: str) -> str:
    """A data name as it is, and a path in a form that holds from any working folder."""
    path = Path(source).expanduser()
    return source if is_named(source) or not path.exists() else str(path.absolute())


def data_record(dataset: data.Dataset) -> dict[str, Any]:
    """What run.json keeps of the data, so that later files can be read as the training images were."""
    return {
        "input_shape": list(dataset.shape),
        "class_names": list(dataset.class_names),
        "pixel_range": dataset.pixel_range and list(dataset.pixel_range),
        "framing": data.Framing.fit(dataset).state(),
        "fingerprint": dataset.fingerprint(),
    }


def introduction(dataset: data.Dataset) -> list[str]:
    """The lines in which `train` shows how it understood the data."""
    splits = {"training": dataset.train, "validation": dataset.val, "test": dataset.test}
    sizes = ", ".join(f"{len(split):,} {name}" for name, split in splits.items() if split)
    shape, names = "x".join(map(str, dataset.shape)), dataset.class_names
    counts = np.bincount(dataset.train.labels, minlength=len(names))
    classes = ", ".join(
        f"{shorten(name, 32)} ({n:,})" for name, n in zip(names[:MOST_CLASSES_SHOWN], counts, strict=False)
    )
    if len(rest := counts[MOST_CLASSES_SHOWN:]):
        classes += f" and {len(rest):,} more ({rest.min():,} to {rest.max():,})"
    lines = [
        f"data    {dataset.name}: {sizes}; {shape}, {len(names)} classes",
        *([f"layout  {dataset.layout}"] if dataset.layout and not is_named(dataset.name) else []),
        f"classes {classes} in training",
    ]
    return [*map(printable, lines)]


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
    dataset = (
        read_splits(recipe, settings_of(recipe, info)) if dataset is None else load_splits(recipe, dataset)
    )
    if dataset.fingerprint() != info["fingerprint"]:
        raise UserError(
            f"the data in {dataset.name} is not what the run was trained on. Give the original as --data, "
            "or start a new run"
        )
    return dataset


def inputs_for(paths: Sequence[Path | str], recipe: Recipe, info: Mapping[str, Any]) -> data.Inputs:
    """Images to classify. None is skipped, so that each has its row."""
    order = recipe.layout if recipe.layout in ("planes", "pixels") else None
    settings = settings_of(recipe, info) | pixels_of(info)
    settings.update(skip_bad=False, layout=order)
    return data.read_inputs(paths, tuple(info["input_shape"]), **settings)


def other_data(source: Path | str, recipe: Recipe, info: Mapping[str, Any]) -> data.Dataset:
    """All of some labelled images, in a run's input shape and label numbers.

    The run's own data, named again or moved, keeps the run's split.
    """
    settings = settings_of(recipe, info) | pixels_of(info)
    read = partial(data.load_dataset, source, like=(tuple(info["input_shape"]), tuple(info["class_names"])))
    if settings.get("legacy"):  # whose own photos were never reframed
        with suppress(UserError):
            if own := as_own(read(**settings | {"framing": None}), recipe, info):
                return own
        settings["layout"] = None
    try:
        other = read(**settings)
    except UserError:
        if not settings["layout"]:
            raise
        other = read(**settings | {"layout": None})  # these files are laid out in another way than the run's
    return as_own(other, recipe, info) or other


def as_own(dataset: data.Dataset, recipe: Recipe, info: Mapping[str, Any]) -> data.Dataset | None:
    with suppress(UserError):
        if dataset.train and load_splits(recipe, dataset).fingerprint() == info["fingerprint"]:
            return load_splits(recipe.replace(limit=None), dataset)
    return None
