"""Finds the weights that RUN, RUN@last or RUN@3 stands for."""

from pathlib import Path
from typing import Any, NamedTuple

from cnn_raw.engine import checkpoint
from cnn_raw.errors import UserError
from cnn_raw.records.checkpoints import Checkpoint, last_epoch, renamed
from cnn_raw.records.folder import RunFolder, folder_and_epoch
from cnn_raw.records.progress import Progress
from cnn_raw.text import listed, notify


class Stored(NamedTuple):
    folder: RunFolder
    info: dict[str, Any]  # run.json
    progress: Progress
    result: dict[str, Any] | None  # of the best epoch; None until the run has finished
    epoch: int
    files: dict[str, bytes]  # that epoch's, as weights.*


def stored_weights(name: Path | str) -> Stored:
    path, wanted = folder_and_epoch(name)
    folder = RunFolder(path)
    info = folder.read_info()
    (progress, files), result = newest_checkpoint(folder, "best" if wanted == "best" else ("best", "last"))
    best, last, kept = progress.best_epoch, len(progress.history), folder.kept_epochs()
    epoch = wanted if isinstance(wanted, int) else best if wanted == "best" else last
    if epoch == best:
        files = renamed(files, "best", "weights")
    elif epoch == last:
        files = renamed(files, "last", "weights") if last_epoch(files) == "last" else unscored_weights(folder)
    elif epoch in kept and epoch < last:
        files = folder.read_epoch(epoch)
    else:
        have = listed([str(k) for k in sorted({best, last, *(k for k in kept if k < last)})], 20)
        raise UserError(
            f"{path} has not kept epoch {epoch}; it has {have}. Train with --keep_every to keep more"
        )
    if not result:
        notify(f"the run has not finished; using epoch {epoch}. Run train --resume --out {path} to finish it")
    return Stored(folder, info, progress, result, epoch, files)


def newest_checkpoint(
    folder: RunFolder, prefix: str | tuple[str, ...]
) -> tuple[Checkpoint, dict[str, Any] | None]:
    """The newest whose files named `prefix`* are intact, and the result that was measured on it."""
    (found, faults), (result, damage) = folder.checkpoints.read(prefix), folder.read_result()
    remedy = f"Run train --resume --out {folder.path}"
    if found is None or not found.progress.history:
        cause = "; ".join(faults) or f"{folder.path} holds no checkpoint of a finished epoch"
        raise UserError(f"{cause}. {remedy if found else 'Restore it from a copy, or train again'}")
    epoch = len(found.progress.history)
    if result and result["epochs"] < epoch:  # an extension was killed before it could remove the file
        result = None
    if result and (
        result["best_epoch"] != found.progress.best_epoch or (prefix != "best" and result["epochs"] > epoch)
    ):
        raise UserError(f"{'; '.join(faults) or 'the latest checkpoint is missing'}. {remedy} to repair it")
    for fault in faults:
        notify(f"{fault}; falling back to the previous checkpoint, from epoch {epoch}")
    for fault in damage:
        notify(fault)
    return found, result


def unscored_weights(folder: RunFolder) -> dict[str, bytes]:
    """Format 1 kept only the best epoch as it was scored. Its last is what training would go on from."""
    state = checkpoint.read("latest", newest_checkpoint(folder, "latest")[0].files)
    model = checkpoint.read("best", newest_checkpoint(folder, "best")[0].files)
    notify(f"{folder.path} is of format 1: its last weights are not averaged, nor its batch norms refreshed")
    return checkpoint.save("weights", {name: state[name] for name in model})
