"""Starts a run from another run's best weights."""

from cnn_raw.engine import checkpoint
from cnn_raw.engine.build import named_variables
from cnn_raw.engine.loop import Trainer
from cnn_raw.errors import UserError
from cnn_raw.experiment.run import best_checkpoint
from cnn_raw.records.folder import RunFolder
from cnn_raw.text import notify


def init_from(path: str, trainer: Trainer) -> None:
    """Copies by name, and executes none of that run's code. Weights sized by the class count may differ."""
    folder = RunFolder(path)
    classes = len(folder.read_info()["class_names"]), len(trainer.dataset.class_names)
    source = checkpoint.read("best", best_checkpoint(folder)[0].files)
    fresh = []
    for name, variable in named_variables(trainer.learner.model).items():
        if name in source and source[name].shape == variable.shape:
            variable.assign(source[name].read_value())
        elif (
            name in source
            and (source[name].shape[-1], variable.shape[-1]) == classes
            and len(set(classes)) > 1
        ):
            fresh.append(name)
        else:
            there = f"shape {source[name].shape}" if name in source else "no such variable"
            raise UserError(
                f"cannot start from {path}: for {name}, of shape {variable.shape}, it has {there}. "
                "Use that run's recipe and image size"
            )
    if fresh:
        notify(
            f"{path} has {classes[0]} classes and this data {classes[1]}, so {', '.join(fresh)} start afresh"
        )
