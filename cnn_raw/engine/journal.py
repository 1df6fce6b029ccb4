"""Keeps the record of a run as it trains: checkpoints, tables, TensorBoard and the console."""

import shlex
import time
from typing import Any

from cnn_raw.engine import snapshots
from cnn_raw.engine.board import Board
from cnn_raw.engine.console import Console, notify
from cnn_raw.engine.divergence import diagnose_validation, finite
from cnn_raw.engine.trainer import Trainer
from cnn_raw.errors import UserError
from cnn_raw.records.checkpoints import Checkpoint
from cnn_raw.records.folder import RunFolder
from cnn_raw.records.progress import Progress


class Journal:
    """Of several workers, only the chief writes."""

    def __init__(self, folder: RunFolder, trainer: Trainer, console: Console, started: float) -> None:
        self.folder, self.trainer, self.console, self.clock = folder, trainer, console, started
        self.writes = trainer.machine.is_chief
        self.progress = Progress()
        self.files: dict[str, bytes] = {}  # of the last checkpoint
        self.saved_step = 0
        self.board = (
            Board(folder.path / "tensorboard") if self.writes and trainer.recipe.tensorboard else None
        )

    def restore(self) -> bool:
        """Goes back to the newest intact checkpoint. False if the run stopped before its first."""
        checkpoint, faults = self.folder.checkpoints.read()
        if checkpoint is None and self.folder.has_epochs():
            cause = "; ".join(faults) or f"{self.folder.checkpoints.path} holds no checkpoint"
            raise UserError(
                f"cannot resume: {cause}. Restore it from a copy, or train again into another --out"
            )
        if checkpoint:
            self.progress, self.files = checkpoint
            self.saved_step = self.progress.step
            snapshots.restore("latest", self.files, self.trainer.state)
        for fault in faults:
            notify(f"{fault}; falling back to the previous checkpoint, at step {self.progress.step}")
        if checkpoint is None:
            notify("the run stopped before its first checkpoint, so it starts from the beginning")
        self.publish()
        return checkpoint is not None

    def save(self) -> None:
        self.files |= snapshots.save("latest", self.trainer.state)
        self.saved_step = self.progress.step
        self.tick()
        if self.writes:
            self.folder.checkpoints.write(Checkpoint(self.progress, self.files))
            self.folder.write_result(None)  # an extended run has now outgrown it

    def tick(self) -> float:
        """Brings the run's total time up to date."""
        self.clock, before = time.perf_counter(), self.clock
        self.progress.total_seconds += self.clock - before
        return self.progress.total_seconds

    def end_epoch(self, row: dict[str, Any]) -> None:
        if not all(map(finite, [row["val_loss"] or 0, *self.trainer.kept.values()])):
            raise diagnose_validation(self.trainer, self.progress.step, row["epoch"])
        self.progress.history.append(row)
        self.progress.epoch_seconds = 0.0
        if best := self.progress.best is row:
            self.files |= snapshots.save("best", self.trainer.kept)
        self.save()
        self.publish()
        self.console.row(row, best)

    def publish(self) -> None:
        if self.writes:
            self.folder.write_rows(self.progress)
        if self.board:
            self.board.write(self.progress)

    def how_to_resume(self) -> str:
        flags = f"--resume --out {shlex.quote(str(self.folder.path))}"
        flags += " --trust_code" * (self.folder.path / "code/0").is_dir()
        return f"Stopped after step {self.progress.step}. To go on: python -m cnn_raw.train {flags}"
