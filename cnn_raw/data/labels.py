"""Numbers the classes. Labels are matched by name, between splits and between a run and other data."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cnn_raw.data.dataset import Dataset, Split
from cnn_raw.data.files import natural
from cnn_raw.data.reading import some
from cnn_raw.errors import UserError

NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


def training_classes(dataset: Dataset) -> list[str]:
    """The classes that have a training image: numbers by value, other names in natural order."""
    names = [dataset.class_names[label] for label in np.unique(dataset.train.labels)]
    return sorted(names, key=float if all(map(NUMBER.fullmatch, names)) else natural)  # type: ignore[arg-type]


def renumber(dataset: Dataset, class_names: Sequence[str], whose: str) -> Dataset:
    """Makes label k mean `class_names[k]`, and an empty validation or test split None."""
    numbers = {name: number for number, name in enumerate(class_names)}
    new = np.array([numbers.get(name, -1) for name in dataset.class_names], np.int32)

    def convert(split: Split) -> Split:
        unknown = [dataset.class_names[label] for label in np.unique(split.labels) if new[label] < 0]
        if unknown:
            raise UserError(
                f"{dataset.name} has images of {some(unknown)}, and {whose} has no such class "
                f"(it has {some(list(class_names))}); rename or remove them"
            )
        return Split(split.pixels, new[split.labels], split.rows)

    val, test = (convert(split) if split else None for split in (dataset.val, dataset.test))
    return replace(dataset, train=convert(dataset.train), val=val, test=test, class_names=tuple(class_names))
