"""Checks that a resumed run is the run that was started."""

import json
from collections.abc import Mapping
from typing import Any

from cnn_raw.engine import checkpoint
from cnn_raw.errors import UserError
from cnn_raw.recipes import Recipe
from cnn_raw.recipes.recipe import CODE, SETTINGS
from cnn_raw.recipes.saving import Unsaved, save_recipe
from cnn_raw.records.checkpoints import Checkpoint
from cnn_raw.records.folder import RunFolder
from cnn_raw.records.sealed import checksum
from cnn_raw.text import notify

MAY_CHANGE = ("epochs", "data", "tensorboard", "layer_stats")  # the fingerprint vouches for moved data


def continued_recipe(given: Recipe, info: Mapping[str, Any]) -> Recipe:
    """The run's own settings with the code of `given`, which may differ only as MAY_CHANGE allows."""
    (fields, files), before = save_recipe(given), info["before_tailoring"]
    saved = {name: getattr(Recipe, name, None) for name in SETTINGS} | info["recipe"]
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


def last_checkpoint(folder: RunFolder) -> Checkpoint | None:
    """The newest that is intact. None if the run stopped before its first."""
    found, faults = folder.checkpoints.read()
    if found is None and folder.has_epochs():
        cause = "; ".join(faults) or f"{folder.checkpoints.path} holds no checkpoint"
        raise UserError(f"cannot resume: {cause}. Restore it from a copy, or train again into another --out")
    for fault in faults:
        notify(
            f"{fault}; falling back to the previous checkpoint, at step {found.progress.step if found else 0}"
        )
    if found is None:
        notify("the run stopped before its first checkpoint, so it starts from the beginning")
    elif "sums" in json.loads(found.files["latest.json"]):  # format 1 kept the epoch's sums in a variable
        variables = checkpoint.read("latest", found.files)
        loss, hits, images = variables.pop("sums").numpy().tolist()
        found.progress.sums = {"images": images, "train_loss": loss, "train_accuracy": hits} if images else {}
        found.files.update(checkpoint.save("latest", variables))
    return found
