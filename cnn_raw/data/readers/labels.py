"""Class names: which column holds them, how they are spelt, and their numbers.

Labels are matched by name, between splits and between a run and other data.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from cnn_raw.data.dataset import Dataset, Split
from cnn_raw.data.readers.files import SPLIT_WORDS, natural, split_named
from cnn_raw.data.readers.reading import Ambiguous, Reading, some
from cnn_raw.errors import UserError

NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
MISSING = re.compile(r"|nan|n/a|null|-?inf|#(n/a|[a-z/0]+[!?])", re.IGNORECASE)
PLAINLY_LABEL = re.compile("labels?|class|target|y|digit|category", re.IGNORECASE)
LABEL = re.compile(f"({PLAINLY_LABEL.pattern}|emotion)([ _]?(id|idx|index|name))?", re.IGNORECASE)
YES_OR_NO = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


def is_asked_for(heading: str, reading: Reading) -> bool:
    return heading.casefold() == (reading.label_column or "\0").casefold()


def label_column(columns: Mapping[str, Collection[str]], reading: Reading, where: object) -> str | None:
    """Of the columns that could be it: the one asked for, or with the known classes, or named as a label."""
    if asked := [name for name in columns if is_asked_for(name, reading)]:
        return asked[0]
    if reading.label_column and reading.for_training:
        raise UserError(f"{where} has no column {reading.label_column!r}, only {some(list(columns), 20)}")
    known = set(map(spelling, reading.classes))
    names = [name for name, cells in columns.items() if cells and known >= set(map(spelling, set(cells)))]
    names = names or list(columns)
    names = [*filter(PLAINLY_LABEL.fullmatch, names)] or [*filter(LABEL.fullmatch, names)] or names
    if len(names) > 1:
        raise Ambiguous(
            f"{where} has several columns that could be the label: {some(names, 20)}; "
            f"choose one with --label_column"
        )
    return names[0] if names else None


def split_in(heading: str, cell: str) -> str | None:
    """The split that a cell names: as a word, or as yes or no under a heading such as is_valid."""
    word = re.sub(r"[ _-]|set$", "", cell.strip().lower())
    if word in YES_OR_NO and heading.lower().startswith("is") and (split := split_named(heading[2:])):
        return split if YES_OR_NO[word] else "test" if split == "train" else "train"
    return SPLIT_WORDS.get(word)


def split_column(columns: Mapping[str, Collection[str]]) -> str | None:
    """The column that is named for splits, or that seems to hold them."""
    for heading, cells in columns.items():
        named = [split_in(heading, cell) for cell in set(cells) if cell]
        is_a_few = len(named) < 5 and "train" in named and any(map(LABEL.fullmatch, columns))
        may_be = all(named) or is_a_few or heading.lower() in ("usage", "set", "subset", "dataset", "phase")
        if heading.lower() in ("split", "partition") or (
            any(named) and may_be and not LABEL.fullmatch(heading)
        ):
            return heading
    return None


def splits_in(heading: str, cells: Sequence[str], place: Callable[[int], str]) -> list[str]:
    """`place(row)` words where a bad cell is, here and below."""
    splits = {cell: split_in(heading, cell) or "" for cell in dict.fromkeys(cells)}
    for cell, split in splits.items():
        if not split:
            raise UserError(
                f"{place(cells.index(cell))}: {cell[:40]!r} is no split; write train, val or test"
            )
    return [splits[cell] for cell in cells]


def classes_in(cells: Sequence[str], place: Callable[[int], str], splits: Sequence[str] = ()) -> list[str]:
    """Where `splits` says that all rows without a label are test rows, they get ""."""
    withheld = splits and all(split == "test" for cell, split in zip(cells, splits, strict=True) if not cell)
    names = {"": ""} if withheld else {}
    for cell in [cell for cell in dict.fromkeys(cells) if cell not in names]:
        try:
            names[cell] = class_name(cell)
        except ValueError as error:
            raise UserError(f"{place(cells.index(cell))}: {error}; give each image a class") from None
    return [names[cell] for cell in cells]


def class_name(label: str) -> str:
    """The labels 3, 03 and 3.0 all name the class "3". Raises ValueError for what is no class."""
    label = label.strip()
    if MISSING.fullmatch(label):
        raise ValueError("the label is missing")
    if len(label) > 255:
        raise ValueError("the label is longer than 255 characters")
    if label.isdecimal():
        return str(int(label))
    if not NUMBER.fullmatch(label):
        return label
    if not float(label).is_integer():
        raise ValueError(f"the label {label} is neither a whole number nor a name")
    return str(int(float(label)))


def require_no_slip(names: Sequence[str], place: Callable[[int], str]) -> None:
    """A slip of typing would become a class of one image."""
    counts = Counter(names)
    words = [name for name in counts if name and not NUMBER.fullmatch(name)]
    among_numbers = sum(counts[word] for word in words) == len(words) <= len(names) / 10
    for word in words:
        meant = unicodedata.normalize("NFKC", word).rstrip(".")
        if counts[word] == 1 and (among_numbers or (meant in counts and spelling(meant) != spelling(word))):
            others = "labels that are numbers" if among_numbers else f"labels {meant!r}"
            raise UserError(
                f"{place(names.index(word))}: the label {word!r} occurs once, among {others}; "
                f"correct it, or remove the row"
            )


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
