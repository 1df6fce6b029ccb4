"""The minibatch shuffler, and one-hot targets."""

from collections.abc import Iterator

import numpy as np
import tensorflow as tf


def minibatches(count: int, batch_size: int, seed: int, epoch: int) -> Iterator[np.ndarray]:
    """Yields the indices 0 .. count-1 once each, shuffled, `batch_size` at a time; the last may be fewer.

    The order depends on (seed, epoch) alone, so a resumed run sees the same batches.
    """
    order = np.random.default_rng([seed, epoch]).permutation(count)
    for start in range(0, count, batch_size):
        yield order[start : start + batch_size]


def even_out(batches: list[np.ndarray]) -> list[np.ndarray]:
    """A last batch of under a quarter of the size shares evenly with the one before it.

    A few images would count for as much as a whole batch, in the update and in batch norm's averages.
    """
    if len(batches) < 2 or len(batches[-1]) >= len(batches[0]) / 4:
        return batches
    return batches[:-2] + np.array_split(np.concatenate(batches[-2:]), 2)


def one_hot(labels: tf.Tensor | np.ndarray, classes: int) -> tf.Tensor:
    """targets[n,k] = 1 where labels[n] = k, else 0. Integers [N] -> float32 [N, classes]."""
    return tf.cast(tf.cast(labels, tf.int64)[..., None] == np.arange(classes), tf.float32)
