"""What run.json says of a run."""

import io
import platform
from collections.abc import Mapping
from typing import Any

import llvmlite
import numpy as np
import tensorflow as tf

import cnn_raw
from cnn_raw import data
from cnn_raw.engine.loop import Trainer
from cnn_raw.experiment.changed_code import formula_files
from cnn_raw.experiment.splits import anchored, data_record
from cnn_raw.recipes import Recipe
from cnn_raw.recipes.saving import save_recipe
from cnn_raw.records.folder import RunFolder

SETTLED = ("epochs", "batch_size", "flip", "normalize", "split_seed", "val_fraction")  # by data and init_from


def describe_run(
    given: Recipe,
    trainer: Trainer,
    dataset: data.Dataset,
    options: Mapping[str, Any],
    published: Mapping[str, Any],
) -> tuple[dict, dict[str, bytes]]:
    """The record, and the files that it names. `given` and `dataset` are as the user's settings give them.

    `published` holds the architectures of the published networks in the model.
    """
    fields, files = save_recipe(trainer.recipe.replace(data=anchored(given.data)))
    as_given, _ = save_recipe(given)
    normalizer = trainer.feed.normalize.state()
    arrays: dict[str, Any] = {key: v for key, v in normalizer.items() if isinstance(v, np.ndarray)}
    if arrays:
        np.savez(buffer := io.BytesIO(), **arrays)
        files["normalizer.npz"] = buffer.getvalue()
    info = {
        "recipe": fields,
        "before_tailoring": {name: as_given[name] for name in SETTLED},
        "pretrained": dict(published),
        "formula_files": formula_files(trainer.recipe, trainer.learner.model),
        **data_record(dataset),
        "normalizer": {key: value for key, value in normalizer.items() if key not in arrays},
        "files": {},  # their checksums, once they are written
        "options": dict(options),
        "machine": str(trainer.machine),
        "kernels": trainer.machine.kernels,
        "versions": {
            "cnn_raw": cnn_raw.__version__,
            "tensorflow": tf.__version__,
            "llvmlite": llvmlite.__version__,
            "numpy": np.__version__,
            "python": platform.python_version(),
        },
    }
    return info, files


def saved_normalizer(folder: RunFolder, info: Mapping[str, Any]) -> data.Normalizer:
    state = dict(info["normalizer"])
    for content in folder.read_files(info, "normalizer.npz").values():
        state.update(np.load(io.BytesIO(content)))
    state.pop("allow_pickle", None)  # format 1 passed it to np.savez, and NumPy 2.0 saved it as an array
    return data.restore_normalizer(state)
