"""Seeded, stratified choices of examples."""

from dataclasses import replace

import numpy as np

from cnn_raw.data.dataset import Dataset, Split
from cnn_raw.errors import UserError


def stratified_order(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A random order in which every prefix holds each class in proportion, and the first rows one of each.

    The r-th of a class's n shuffled examples stands at (r + 1/2) / n of the way along.
    """
    shuffled = rng.permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    counts = np.bincount(labels)
    rank = np.empty(len(labels))
    rank[by_class] = np.arange(len(labels)) - np.repeat(np.cumsum(counts) - counts, counts)
    place = np.where(rank == 0, 0, (rank + 0.5) / counts[labels])
    return shuffled[np.argsort(place[shuffled], kind="stable")]


def split_dataset(dataset: Dataset, *, val_fraction: float, seed: int, limit: int | None = None) -> Dataset:
    """Holds out `val_fraction` of each class, then keeps at most `limit` images of each split.

    A validation split that came with the data is kept, and a fraction of 0 holds nothing out.
    Every class keeps at least one training image.
    """
    if not 0 <= val_fraction < 1:
        raise UserError(f"val_fraction is {val_fraction}; give a share from 0 up to, but not including, 1")
    if limit is not None and limit < 1:
        raise UserError(f"limit is {limit}; give 1 or more")
    rng = np.random.default_rng([seed, *b"split"])
    train, val = dataset.train, dataset.val
    if val is None and val_fraction > 0:
        order = stratified_order(train.labels, rng)
        kept = min(round(len(train) * (1 - val_fraction)), len(train) - 1)
        kept = max(kept, len(np.unique(train.labels)))
        if kept == len(train):
            raise UserError(
                f"{dataset.name} has one image a class, which leaves none for validation; "
                f"add images or pass --val_fraction 0"
            )
        train, val = train.subset(order[:kept]), train.subset(order[kept:])

    def limited(split: Split) -> Split:
        if limit is None or len(split) <= limit:
            return split
        return split.subset(stratified_order(split.labels, rng)[:limit])

    return replace(
        dataset, train=limited(train), val=val and limited(val), test=dataset.test and limited(dataset.test)
    )
