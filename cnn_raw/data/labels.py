"""Numbers the classes. Labels are matched by name, between splits and between a run and other data."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cnn_raw.data.dataset import Dataset, Split
from cnn_raw.data.files import natural
from cnn_raw.data.reading import some
from cnn_raw.errors import UserError

NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


def spelling(name: str) -> str:
    """What two names of one class share. Case counts only in a single letter, as in a set of handwriting."""
    name = unicodedata.normalize("NFC", name).strip()  # macOS stores accents apart from their letters
    return name.casefold() if len(name) > 1 else name


def training_classes(dataset: Dataset) -> list[str]:
    """The classes that have a training image: numbers by value, other names in natural order."""
    found = [dataset.class_names[label] for label in np.unique(dataset.train.labels)]
    names = sorted({spelling(name): name for name in reversed(found)}.values(), key=natural)
    return sorted(names, key=float) if all(map(NUMBER.fullmatch, names)) else names


def renumber(dataset: Dataset, class_names: Sequence[str], whose: str) -> Dataset:
    """Makes label k mean `class_names[k]`, and an empty validation or test split None."""
    numbers = {spelling(name): number for number, name in enumerate(class_names)}
    new = np.array([numbers.get(spelling(name), -1) for name in dataset.class_names], np.int32)
    notes = dataset.notes
    known = set(class_names)
    if respelt := [
        name for name, k in zip(dataset.class_names, new, strict=True) if k >= 0 and name not in known
    ]:
        notes += (f"joined to the class of the same name in another case: {some(respelt)}",)

    def convert(split: Split) -> Split:
        unknown = [dataset.class_names[label] for label in np.unique(split.labels) if new[label] < 0]
        if unknown:
            raise UserError(
                f"{dataset.name} has images of {some(unknown)}, and {whose} has no such class "
                f"(it has {some(list(class_names))}); rename or remove them"
            )
        return Split(split.pixels, new[split.labels], split.rows)

    val, test = (convert(split) if split else None for split in (dataset.val, dataset.test))
    return replace(
        dataset, train=convert(dataset.train), val=val, test=test, class_names=tuple(class_names), notes=notes
    )
