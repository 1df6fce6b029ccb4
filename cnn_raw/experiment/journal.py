"""All that goes on around the loop: timers, the progress bar, Ctrl-C, and the run folder's records."""

import shlex
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

from cnn_raw.engine import checkpoint
from cnn_raw.engine.divergence import diagnose, diagnose_validation, finite, is_finite
from cnn_raw.engine.feed import Batch
from cnn_raw.engine.loop import Trainer
from cnn_raw.experiment.console import Console
from cnn_raw.experiment.layer_stats import LayerStats
from cnn_raw.experiment.tensorboard import EventFile
from cnn_raw.records.checkpoints import Checkpoint
from cnn_raw.records.folder import RunFolder, json_lines

SECONDS_BETWEEN_CHECKS = 1  # reading the loss makes the host wait for the device
SECONDS_BETWEEN_SAVES = 300  # within a long epoch


class Stopped(KeyboardInterrupt):
    def __init__(self, message: str, number: int) -> None:
        super().__init__(message)
        self.signal = number


class Signals:
    """Lets Ctrl-C and SIGTERM wait for the end of the step, to save there. A second one stops at once."""

    def __init__(self) -> None:
        self.received = 0
        self.handlers: dict[int, Any] = {}

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():
            self.handlers = {n: signal.signal(n, self.note) for n in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self.handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def note(self, number: int, frame: object) -> None:
        if self.received:
            raise self.stop("Stopped. --resume goes on from the last checkpoint.")
        self.received = number

    def stop(self, message: str) -> Stopped:
        return Stopped(message, self.received)


class Journal:
    """Goes on from the checkpoint `start`. Of several workers, only the chief writes."""

    def __init__(
        self, folder: RunFolder, trainer: Trainer, start: Checkpoint, console: Console, clock: float
    ) -> None:
        self.folder, self.trainer, self.console, self.clock = folder, trainer, console, clock
        self.progress, self.files = start
        self.saved_step = self.progress.step
        self.signals, self.stats = Signals(), LayerStats(trainer)
        self.writes = trainer.machine.is_chief
        self.events = EventFile(folder.path / "tensorboard") if trainer.recipe.tensorboard else None

    def watch(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Hands an epoch's batches to the loop, and does its own work between the steps."""
        progress, steps = self.progress, self.trainer.feed.steps_per_epoch
        epoch = len(progress.history) + 1
        clock = checked = saved = time.perf_counter()
        with self.console.bar(epoch, progress.step % steps, steps) as bar:
            for batch in batches:
                before = self.stats.weights_if_due(progress.step)
                yield batch
                last = progress.step % steps == 0
                save = not last and (self.signals.received or clock - saved > SECONDS_BETWEEN_SAVES)
                if last or save or clock - checked > SECONDS_BETWEEN_CHECKS:
                    loss, checked = progress.epoch_means()["train_loss"], clock
                    if not is_finite(self.trainer, loss):
                        raise diagnose(self.trainer, self.files, self.saved_step, progress.step)
                    bar.set_postfix_str(f"loss {loss:.4f}", refresh=False)
                progress.epoch_seconds += time.perf_counter() - clock
                bar.update()
                if before:
                    progress.layers += json_lines(self.stats.rows(epoch, batch, before))
                if save:
                    self.save(checkpoint.save("latest", self.trainer.learner.state))
                    saved = clock
                clock = time.perf_counter()

    def end_epoch(self, row: dict[str, Any]) -> None:
        """Adds the rate and the times to an epoch's row, and the row to the history."""
        trainer, progress = self.trainer, self.progress
        if not all(map(finite, [row["val_loss"] or 0, *trainer.validator.variables.values()])):
            raise diagnose_validation(trainer, progress.step, row["epoch"])
        row["learning_rate"] = trainer.feed.rate(progress.step - 1)
        row["train_seconds"] = progress.epoch_seconds
        row["images_per_second"] = len(trainer.dataset.train) / progress.epoch_seconds
        progress.add_epoch(row)

    def save(self, files: dict[str, bytes]) -> None:
        """Commits a checkpoint, in which `files` replace their namesakes. Then it obeys a signal."""
        progress = self.progress
        self.files, self.saved_step = self.files | files, progress.step
        self.tick()
        if self.writes:
            self.folder.checkpoints.write(Checkpoint(progress, self.files))
            self.folder.write_result(None)  # an extended run has now outgrown it
        if progress.history and not progress.sums:  # an epoch has just ended
            self.publish()
            self.console.row(progress.history[-1], progress.best is progress.history[-1])
        if self.signals.received:
            flags = f"--resume --out {shlex.quote(str(self.folder.path))}"
            flags += " --trust_code" * (self.folder.path / "code").is_dir()
            raise self.signals.stop(
                f"Stopped after step {progress.step}. To go on: python -m cnn_raw.train {flags}"
            )

    def publish(self) -> None:
        if self.writes:
            self.folder.write_rows(self.progress)
            if self.events:
                self.events.write(self.progress)

    def tick(self) -> float:
        """Brings the run's total time up to date."""
        self.clock, before = time.perf_counter(), self.clock
        self.progress.total_seconds += self.clock - before
        return self.progress.total_seconds
