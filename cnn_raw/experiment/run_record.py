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
from cnn_raw.experiment.splits import anchored, data_record
from cnn_raw.recipes import Recipe
from cnn_raw.recipes.saving import save_recipe
from cnn_raw.records.folder import RunFolder


def describe_run(
    given: Recipe, trainer: Trainer, options: Mapping[str, Any]
) -> tuple[dict, dict[str, bytes]]:
    """The record, and the files that it names. `given` is the recipe before it was tailored to the data."""
    dataset = trainer.dataset
    fields, files = save_recipe(trainer.recipe.replace(data=anchored(given.data)))
    normalizer = trainer.feed.normalize.state()
    if arrays := {key: value for key, value in normalizer.items() if isinstance(value, np.ndarray)}:
        np.savez(buffer := io.BytesIO(), allow_pickle=False, **arrays)
        files["normalizer.npz"] = buffer.getvalue()
    info = {
        "recipe": fields,
        "before_tailoring": {name: getattr(given, name) for name in ("epochs", "batch_size", "flip")},
        **data_record(dataset),
        "normalizer": {key: value for key, value in normalizer.items() if key not in arrays},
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
    return data.restore_normalizer(state)
