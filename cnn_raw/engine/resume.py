"""Checks that a resumed run is the run that was started."""

from collections.abc import Mapping
from typing import Any

from cnn_raw.errors import UserError
from cnn_raw.recipes import Recipe
from cnn_raw.recipes.recipe import CODE, SETTINGS
from cnn_raw.recipes.saving import Unsaved, save_recipe
from cnn_raw.records.sealed import checksum

MAY_CHANGE = ("epochs", "data", "tensorboard", "layer_stats")  # the fingerprint vouches for moved data


def continued_recipe(given: Recipe, info: Mapping[str, Any]) -> Recipe:
    """The run's own settings with the code of `given`, which may differ only as MAY_CHANGE allows."""
    (fields, files), saved, before = save_recipe(given), info["recipe"], info["before_tailoring"]
    for name in SETTINGS:
        if isinstance(code := getattr(given, name), Unsaved):
            code()
        if name in CODE and str(saved[name]).startswith("python:") and code is not None:
            continue  # nothing to compare with; restoring checks the variables
        if name not in MAY_CHANGE and fields[name] not in (saved[name], before.get(name, saved[name])):
            raise UserError(
                f"the run has {name} {saved[name]}, not {fields[name]}. Resume without that change, "
                "or start a new run from its weights with --init_from"
            )
    for name, text in files.items():
        if info["files"].get(name, checksum(text)) != checksum(text):
            raise UserError(
                f"{name.split('/', 2)[2]} has changed since the run began. To resume with the run's copy, "
                "leave --recipe out and add --trust_code"
            )
    untouched = given.epochs == before["epochs"] and "epochs" not in given.chosen
    epochs = saved["epochs"] if untouched else given.epochs
    return given.replace(
        epochs=epochs, batch_size=saved["batch_size"], flip=saved["flip"], name=saved["name"]
    )
