"""The training loop."""

import time

from cnn_raw.engine.divergence import diagnose
from cnn_raw.engine.journal import Journal
from cnn_raw.engine.layer_stats import LayerStats
from cnn_raw.engine.signals import Signals
from cnn_raw.engine.trainer import Trainer
from cnn_raw.recipes import Recipe
from cnn_raw.records.folder import json_lines
from cnn_raw.records.progress import Progress

SECONDS_BETWEEN_CHECKS = 1  # reading the loss makes the host wait for the device
SECONDS_BETWEEN_SAVES = 300  # within a long epoch


def is_finished(recipe: Recipe, progress: Progress) -> bool:
    out_of_patience = recipe.patience > 0 and progress.stale_epochs(recipe.min_delta) >= recipe.patience
    return len(progress.history) >= recipe.epochs or out_of_patience


def train(trainer: Trainer, journal: Journal) -> None:
    """Goes on from wherever `journal.progress` stands."""
    progress, stats = journal.progress, LayerStats(trainer)
    with Signals() as signals:
        while not is_finished(trainer.recipe, progress):
            epoch = len(progress.history) + 1
            train_epoch(epoch, trainer, journal, stats, signals)
            train_loss, train_accuracy = trainer.end_epoch()
            val_loss, val_accuracy = trainer.validate(last=epoch == trainer.recipe.epochs)
            journal.end_epoch(
                {
                    "epoch": epoch,
                    "train_loss": train_loss,
                    "train_accuracy": train_accuracy,
                    "val_loss": val_loss,
                    "val_accuracy": val_accuracy,
                    "learning_rate": trainer.feed.rate(progress.step - 1),
                    "train_seconds": progress.epoch_seconds,
                    "images_per_second": len(trainer.dataset.train) / progress.epoch_seconds,
                }
            )
            if signals.received:
                raise signals.stop(journal.how_to_resume())


def train_epoch(epoch: int, trainer: Trainer, journal: Journal, stats: LayerStats, signals: Signals) -> None:
    progress, feed = journal.progress, trainer.feed
    clock = checked = saved = time.perf_counter()
    with journal.console.bar(epoch, progress.step % feed.steps_per_epoch, feed.steps_per_epoch) as bar:
        for batch in feed.rest_of_epoch(progress.step):
            before = stats.weights_if_due(progress.step)
            trainer.step(batch)
            progress.step += 1

            last = progress.step % feed.steps_per_epoch == 0
            save = not last and (signals.received or clock - saved > SECONDS_BETWEEN_SAVES)
            if last or save or clock - checked > SECONDS_BETWEEN_CHECKS:
                loss, _, images = trainer.sums.numpy()
                if not trainer.is_finite():
                    raise diagnose(trainer, journal)
                bar.set_postfix_str(f"loss {loss / images:.4f}", refresh=False)
                checked = clock
            progress.epoch_seconds += time.perf_counter() - clock
            bar.update()

            if before:
                progress.layers += json_lines(stats.rows(epoch, batch, before))
            if save:
                journal.save()
                saved = clock
                if signals.received:
                    raise signals.stop(journal.how_to_resume())
            clock = time.perf_counter()
