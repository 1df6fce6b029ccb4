"""What is worth knowing about a data set before training on it."""

from collections import Counter
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from cnn_raw.data import Dataset, Split
from cnn_raw.text import counted

IMBALANCE = 3  # the largest class over the smallest, from which it is worth a warning


@dataclass(frozen=True)
class DataCheck:
    """Counts by split name. Two images are duplicates if every pixel is equal, after any resizing."""

    class_names: tuple[str, ...]
    counts: dict[str, np.ndarray]  # images of each class
    blank: dict[str, int]  # images of one colour
    repeated: dict[str, int]  # images that repeat an earlier one of their split
    crossing: dict[tuple[str, str], int]  # images of the second split that the first has too
    conflicting: int  # pictures that occur under more than one label

    def findings(self) -> list[tuple[str, str, str]]:
        """Rows of ("ok" or "warning", topic, what was found)."""
        train, names = self.counts["train"], self.class_names
        blank = [f"{counted(n, 'blank image')} in {split}" for split, n in self.blank.items() if n]
        absent = [
            f"{split} has no image of {counted(n, 'class', 'classes')}, such as {names[counts.argmin()]}"
            for split, counts in self.counts.items()
            if (n := int(np.sum(counts == 0)))
        ]
        spread = (
            " to ".join(f"{n:,}" for n in np.unique([train.min(), train.max()])) + " training images a class"
        )
        uneven = [f"{spread}; {names[train.argmin()]} is rarest. Try --class_weights balanced"]
        crossing = [
            counted(n, f"{b} image is", f"{b} images are") + f" also in {a}"
            for (a, b), n in self.crossing.items()
            if n
        ]
        repeated = [f"{counted(n, 'repeat')} within {split}" for split, n in self.repeated.items() if n]
        conflicting = [f"{counted(self.conflicting, 'image')} with more than one label"]
        topics = (
            ("missing values", blank + absent, "every pixel is a number; no blank image, no empty class"),
            ("balance", uneven if train.max() >= IMBALANCE * train.min() else [], spread),
            ("leaks", crossing, "no image is in two splits"),
            ("duplicates", repeated, "none within a split"),
            ("labels", conflicting if self.conflicting else [], "no image has two labels"),
        )
        return [("warning" if bad else "ok", topic, "; ".join(bad) or fine) for topic, bad, fine in topics]


def splits_of(dataset: Dataset) -> dict[str, Split]:
    """The splits that have images, by name."""
    splits = {"train": dataset.train, "val": dataset.val, "test": dataset.test}
    return {name: split for name, split in splits.items() if split is not None and len(split)}


def count_blank(split: Split) -> int:
    """How many images are of one colour."""
    channels = split.shape[-1]
    rows = (block.reshape(len(block), -1) for block in split.blocks())
    return sum(int((row[:, channels:] == row[:, :-channels]).all(1).sum()) for row in rows)


def check_data(dataset: Dataset) -> DataCheck:
    """Reads every image once. Empty cells and NaN do not get this far: the readers refuse them."""
    counts, blank, seen, labelled = {}, {}, {}, set[tuple[int, int]]()
    for name, split in splits_of(dataset).items():
        digests, blank[name] = split.hashes().tolist(), count_blank(split)
        counts[name] = np.bincount(split.labels, minlength=len(dataset.class_names))
        seen[name] = Counter(digests)
        labelled.update(zip(digests, split.labels.tolist(), strict=True))
    return DataCheck(
        dataset.class_names,
        counts,
        blank,
        repeated={name: images.total() - len(images) for name, images in seen.items()},
        crossing={
            (a, b): sum(seen[b][d] for d in seen[a].keys() & seen[b]) for a, b in combinations(seen, 2)
        },
        conflicting=sum(labels > 1 for labels in Counter(digest for digest, _ in labelled).values()),
    )
