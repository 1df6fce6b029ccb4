"""Settles the parts of a recipe that depend on the data."""

import math

import numpy as np

from cnn_raw.data import Dataset
from cnn_raw.errors import UserError
from cnn_raw.recipes import Recipe

SMALLEST_BATCH = 32  # that min_steps goes down to


def tailor(recipe: Recipe, dataset: Dataset) -> Recipe:
    """The recipe with the batch size, epochs and flip that the run will use."""
    count, batch, epochs = len(dataset.train), recipe.batch_size, recipe.epochs
    if "batch_size" not in recipe.chosen and epochs * math.ceil(count / batch) < recipe.min_steps:
        batch = min(batch, max(count * epochs // recipe.min_steps, SMALLEST_BATCH))
    if "epochs" not in recipe.chosen:
        epochs = max(epochs, math.ceil(recipe.min_steps / math.ceil(count / batch)))
    flip = recipe.flip if recipe.flip != "auto" else "alternating" if dataset.mirror_safe else "none"
    if recipe.patience and not dataset.val:
        raise UserError(
            "patience watches the validation loss. Give a --val_fraction above 0, or --patience 0"
        )
    return recipe.replace(batch_size=batch, epochs=epochs, flip=flip, chosen=recipe.chosen)


def class_weights(recipe: Recipe, dataset: Dataset) -> np.ndarray | None:
    """Balanced weights are examples / (classes * examples of the class), so they average 1."""
    given, classes = recipe.class_weights, len(dataset.class_names)
    if given == "balanced":
        counts = np.bincount(dataset.train.labels, minlength=classes)
        given = counts.sum() / (np.count_nonzero(counts) * np.maximum(counts, 1))
    elif given is not None and len(given) != classes:
        raise UserError(
            f"class_weights has {len(given)} values, and the data {classes} classes. Give one for each"
        )
    return None if given is None else np.asarray(given, np.float32)
