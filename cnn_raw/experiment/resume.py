"""Checks that a resumed run is the run that was started."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from cnn_raw.engine import checkpoint
from cnn_raw.engine.loop import Trainer
from cnn_raw.engine.state import OUTSIDE
from cnn_raw.errors import UserError
from cnn_raw.experiment.changed_code import formula_files, restore_as_trained
from cnn_raw.experiment.run_record import SETTLED
from cnn_raw.recipes import Recipe
from cnn_raw.recipes.kinds import Suggested
from cnn_raw.recipes.recipe import CODE, SETTINGS
from cnn_raw.recipes.saving import Unsaved, save_recipe, without_folder
from cnn_raw.records.checkpoints import Checkpoint, last_epoch, renamed
from cnn_raw.records.folder import RunFolder
from cnn_raw.text import notify

RECORDING = ("tensorboard", "layer_stats", "keep_every")
MAY_CHANGE = ("epochs", "data", *RECORDING)  # the fingerprint vouches for moved data


def continued_recipe(given: Recipe, info: Mapping[str, Any]) -> Recipe:
    """The run's own settings with the code of `given`, which may differ only as MAY_CHANGE allows."""
    saved = {name: getattr(Recipe, name, None) for name in SETTINGS} | info["recipe"]
    if saved["format_1"]:  # there, a decay of 0 left the optimizer's own
        given = given.replace(format_1=True, weight_decay=given.weight_decay or None)
    fields, before = save_recipe(given)[0], info["before_tailoring"]
    for name, value in saved["settings"].items():
        if fields["settings"].get(name, value) != value:
            raise changed_setting(name, value, fields["settings"][name])
    for name in SETTINGS:
        if isinstance(code := getattr(given, name), Unsaved):
            code()
        if name in CODE and str(saved[name]).startswith("python:") and code is not None:
            objects = all(str(side[name]).endswith(")") for side in (fields, saved))
            if not objects:  # nothing to compare with; restoring checks the variables and the answers
                continue
        now, then = (without_folder(side[name]) if name in CODE else side[name] for side in (fields, saved))
        if name not in MAY_CHANGE and now not in (then, before.get(name, then)):
            raise changed_setting(name, then, now)
    asked = not isinstance(given.epochs, Suggested) and not (
        given.min_steps and given.epochs == before["epochs"]
    )
    settled: dict[str, Any] = {name: saved[name] for name in SETTLED} | (
        {"epochs": given.epochs} if asked else {}
    )
    return dataclasses.replace(given, **settled, name=saved["name"])


def changed_setting(name: str, then: object, now: object) -> UserError:
    return UserError(
        f"the run has {name} {then}, not {now}. Resume without that change, "
        "or start a new run from its weights with --init_from"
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
    elif "sums" in checkpoint.names("latest", found.files):  # format 1 kept the epoch's sums in a variable
        variables = checkpoint.read("latest", found.files)
        loss, hits, images = variables.pop("sums").numpy().tolist()
        found.progress.sums = {"images": images, "train_loss": loss, "train_accuracy": hits} if images else {}
        found.files.update(checkpoint.save("latest", variables))
    return found


def restore_training(trainer: Trainer, start: Checkpoint, info: Mapping[str, Any], allowed: bool) -> bool:
    """Brings the trainer to the checkpoint. Returns whether its network answers as it did."""
    scored = renamed(start.files, last_epoch(start.files), "weights")
    classifier, saved = trainer.validator.classifier, checkpoint.names("latest", start.files)
    as_trained = not scored or restore_as_trained(scored, classifier, trainer.recipe, info, allowed)
    for name, value in start.progress.step_attributes.items():  # JSON has made lists of tuples
        was_tuple = isinstance(getattr(trainer.learner.step, name, None), tuple)
        setattr(trainer.learner.step, name, tuple(value) if was_tuple else copy.deepcopy(value))
    if len(saved) > len(trainer.learner.state):  # a step shows some of its variables only when it is taken
        trainer.step(
            trainer.feed.batch(0, np.arange(min(trainer.recipe.batch_size, len(trainer.dataset.train))))
        )
    state = trainer.learner.state
    for name in saved:
        if name.startswith(OUTSIDE) and name not in state:
            raise UserError(
                f"the step uses a variable {name.split()[1]} from outside the run, such as a teacher's, and "
                "it no longer has the values that it had. Put them back, or start a new run with --init_from"
            )
    state = {name: v for name, v in state.items() if name in saved or not name.startswith(OUTSIDE)}
    checkpoint.restore("latest", start.files, state, by_order="weights.logits.npy" in scored)
    return as_trained


def record_new_code(info: dict[str, Any], folder: RunFolder, trainer: Trainer) -> dict[str, bytes] | None:
    """Makes `info` name the code that trains from here on. Returns its files, if they are other than before.

    The user's edited files go into a new folder, so that run.json never names a file that is half replaced.
    """
    info["formula_files"] = formula_files(trainer.recipe, trainer.learner.model)
    files = folder.read_files(info, "")
    used = [int(path.name) for path in (folder.path / "code").glob("*") if path.name.isdecimal()]
    fields, code = save_recipe(trainer.recipe, max(used, default=-1) + 1)
    copies = {(without_folder(name), text) for name, text in files.items()}
    if all((without_folder(name), text) in copies for name, text in code.items()):
        return None
    info["recipe"] |= {name: fields[name] for name in CODE}
    return {name: text for name, text in files.items() if not name.startswith("code/")} | code
