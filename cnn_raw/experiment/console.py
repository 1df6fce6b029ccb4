"""What a run prints."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tqdm import tqdm

from cnn_raw.data import Dataset
from cnn_raw.experiment.splits import introduction
from cnn_raw.recipes import Recipe
from cnn_raw.text import printable

FEW_A_CLASS = 500  # training images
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
        self.quiet, self.header = quiet, ""

    def say(self, line: str) -> None:
        if not self.quiet:
            print(line, flush=True)

    def introduce(self, recipe: Recipe, dataset: Dataset, parameters: int, machine: str, folder: str) -> None:
        flip = "no flip" if recipe.flip == "none" else f"{recipe.flip} flip"
        precision = "" if recipe.precision == "float32" else f", {recipe.precision}"
        settings = f"{recipe.epochs} epoch{'s' * (recipe.epochs > 1)}, batch {recipe.batch_size}, {flip}"
        own = "".join(f", {name} {value}" for name, value in recipe.settings.items())
        self.say(
            printable(
                f"recipe  {recipe.name}: {parameters:,} parameters, {settings}, seed {recipe.seed}{own}"
            )
        )
        for line in introduction(dataset):
            self.say(line)
        self.say(f"device  {machine}{precision}")
        self.say(f"folder  {folder}")

    def suggest_finetuning(self, recipe: Recipe, dataset: Dataset) -> None:
        """For a network that starts from nothing, on a folder of few photos."""
        few = len(dataset.train) <= FEW_A_CLASS * len(dataset.class_names) and not recipe.limit
        if few and min(dataset.shape[:2]) >= 32 and Path(recipe.data).expanduser().is_dir():
            self.say("hint    on so few photos, published weights usually do far better: --recipe finetune")

    def bar(self, epoch: int, done: int, steps: int) -> tqdm:
        """Shown only on a terminal."""
        hidden = True if self.quiet else None
        return tqdm(
            desc=f"epoch {epoch}", initial=done, total=steps, unit="step", leave=False, disable=hidden
        )

    def row(self, row: Mapping[str, Any], best: bool) -> None:
        """The user's own numbers follow ours, under their keys."""
        columns = COLUMNS | {key: (printable(key).rjust(9), ".4g") for key in row if key not in COLUMNS}
        if (header := "  ".join(title for title, _ in columns.values())) != self.header:
            self.header = header
            self.say(f"\n{header}")
        cells = [
            ("-" if row[key] is None else format(row[key], style)).rjust(len(title))
            for key, (title, style) in columns.items()
        ]
        self.say("  ".join(cells) + "  best" * best)

    def conclude(self, result: Mapping[str, Any], best: Mapping[str, Any], recipe: Recipe) -> None:
        """`best` is the row of the epoch that was kept."""

        def flattered(split: str) -> str:
            seen = result.get(f"{split}_images_trained_on")
            return f" (the weights were trained on {seen:,} of these images)" if seen else ""

        self.say("")
        if result["epochs"] < recipe.epochs:
            self.say(f"stopped early: {recipe.patience} epochs with no fall in validation loss")
        epoch, key = (
            f"{'last' if recipe.select == 'last' else 'best'} epoch {best['epoch']}",
            recipe.selected_key,
        )
        if key != "val_accuracy" and best.get(key) is not None:
            epoch += printable(f", by {key} {best[key]:.4g}")
        if result["val_accuracy"] is not None:
            self.say(f"{epoch}: validation accuracy {result['val_accuracy']:.2%}{flattered('val')}")
        elif recipe.select != Recipe.select:
            self.say(epoch)
        if result["test_accuracy"] is not None:
            tta = result.get("test_accuracy_tta")
            views = "" if tta is None else f" on one view, {tta:.2%} with test-time augmentation"
            self.say(f"test accuracy {result['test_accuracy']:.2%}{views}{flattered('test')}")
        for name, value in result.items():
            if name.startswith("test_") and name[5:] not in ("accuracy", "accuracy_tta", "images_trained_on"):
                self.say(printable(f"test {name[5:]} {'-' if value is None else format(value, '.4g')}"))
        self.say(f"finished in {result['total_seconds']:.1f} s")
