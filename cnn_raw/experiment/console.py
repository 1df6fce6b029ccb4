"""What a run prints."""

from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from cnn_raw.data import Dataset
from cnn_raw.experiment.splits import introduction
from cnn_raw.recipes import Recipe

COLUMNS = {  # key: (title, format)
    "epoch": ("epoch", "d"),
    "train_loss": ("train loss", ".4f"),
    "train_accuracy": ("train acc", ".2%"),
    "val_loss": ("val loss", ".4f"),
    "val_accuracy": ("val acc", ".2%"),
    "learning_rate": ("     rate", ".3g"),
    "train_seconds": ("seconds", ".1f"),
    "images_per_second": ("images/s", ",.0f"),
}


class Console:
    def __init__(self, quiet: bool) -> None:
        self.quiet, self.has_header = quiet, False

    def say(self, line: str) -> None:
        if not self.quiet:
            print(line, flush=True)

    def introduce(self, recipe: Recipe, dataset: Dataset, parameters: int, machine: str, folder: str) -> None:
        flip = "no flip" if recipe.flip == "none" else f"{recipe.flip} flip"
        precision = "" if recipe.precision == "float32" else f", {recipe.precision}"
        settings = f"{recipe.epochs} epoch{'s' * (recipe.epochs > 1)}, batch {recipe.batch_size}, {flip}"
        self.say(f"recipe  {recipe.name}: {parameters:,} parameters, {settings}, seed {recipe.seed}")
        for line in introduction(dataset):
            self.say(line)
        self.say(f"device  {machine}{precision}")
        self.say(f"folder  {folder}")

    def bar(self, epoch: int, done: int, steps: int) -> tqdm:
        """Shown only on a terminal."""
        hidden = True if self.quiet else None
        return tqdm(
            desc=f"epoch {epoch}", initial=done, total=steps, unit="step", leave=False, disable=hidden
        )

    def row(self, row: Mapping[str, Any], best: bool) -> None:
        if not self.has_header:
            self.say("\n" + "  ".join(title for title, _ in COLUMNS.values()))
            self.has_header = True
        cells = [
            ("-" if row[key] is None else format(row[key], style)).rjust(len(title))
            for key, (title, style) in COLUMNS.items()
        ]
        self.say("  ".join(cells) + "  best" * (best and row["val_accuracy"] is not None))

    def conclude(self, result: Mapping[str, Any], recipe: Recipe) -> None:
        self.say("")
        if result["epochs"] < recipe.epochs:
            self.say(f"stopped early: {recipe.patience} epochs with no fall in validation loss")
        if result["val_accuracy"] is not None:
            self.say(f"best epoch {result['best_epoch']}: validation accuracy {result['val_accuracy']:.2%}")
        if result["test_accuracy"] is not None:
            tta = result.get("test_accuracy_tta")
            views = "" if tta is None else f" on one view, {tta:.2%} with test-time augmentation"
            self.say(f"test accuracy {result['test_accuracy']:.2%}{views}")
        self.say(f"finished in {result['total_seconds']:.1f} s")
