"""Scores a run on held-out images."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cnn_raw.analysis.scores import Estimate, Scores, percent, proportion
from cnn_raw.data import Dataset, Split
from cnn_raw.errors import UserError
from cnn_raw.experiment.leaks import caveat
from cnn_raw.experiment.run import Run
from cnn_raw.text import format_table, notify, printable, shorten

MOST_COLUMNS = 20  # of a confusion matrix on the terminal


@dataclass(frozen=True)
class Evaluation:
    """`print` shows all of it. Everything but `tta_accuracy` comes from one view of each image."""

    weights: str  # which epoch's, in words
    data: str  # the data's name or path
    subject: str  # which images were scored, in words
    split: Split
    loss: float  # mean cross-entropy
    scores: Scores
    confidence: np.ndarray  # [N], the probability given to the predicted class
    tta_accuracy: Estimate | None
    metrics: dict[str, float]  # the recipe's own

    def headline(self) -> list[tuple[str, str, str]]:
        """Rows of (what, value, interval)."""
        accuracies = {"accuracy": self.scores.accuracy, "with test-time augmentation": self.tta_accuracy}
        rows = [
            (name, f"{a.value:.2%}", f"95% interval {a.low:.2%} to {a.high:.2%}")
            for name, a in accuracies.items()
            if a
        ]
        return [
            *rows,
            ("loss", f"{self.loss:.4f}", ""),
            ("mean F1 of classes", percent(self.scores.macro_f1, 2), ""),
            *((name, f"{value:.4g}", "") for name, value in self.metrics.items()),
        ]

    def __str__(self) -> str:
        scores = self.scores
        if len(scores.class_names) <= MOST_COLUMNS:
            rows = [(shorten(n), *row) for n, row in zip(scores.class_names, scores.confusion(), strict=True)]
            header = ("", *(shorten(name, 10) for name in scores.class_names))
            confusion = "Confusion: rows are true, columns predicted\n" + format_table([header, *rows])
        else:
            rows = [("true", "predicted", "images"), *scores.commonest_mistakes()]
            confusion = "The commonest mistakes (report draws the matrix)\n" + format_table(rows, "<<")
        tables = format_table(self.headline(), "<><"), format_table(scores.by_class())
        opening = "\n".join(map(printable, filter(None, [self.subject, self.weights, scores.failure()])))
        return "\n\n".join([opening, *tables, confusion])


def choose_split(dataset: Dataset, wanted: str | None, own: bool) -> tuple[Split, str]:
    """The split to score and what to call it. `own` says that the run was trained on this data."""
    if wanted not in (None, "test", "val", "train"):
        raise UserError(f"there is no split {wanted!r}. Choose test, val or train")
    choices = {"test": dataset.test, "val": dataset.val, "train": dataset.train}
    name = wanted or next(name for name, split in choices.items() if split)
    split = choices[name]
    if not split:
        others = " or ".join(name for name, split in choices.items() if split)
        raise UserError(
            f"{dataset.name} has no {name} split here. Use --split {others}, or give other --data"
        )
    whole = not own and not dataset.test and not dataset.val
    kind = "" if whole else {"test": "test ", "val": "validation ", "train": "training "}[name]
    subject = f"{len(split):,} {kind}images of {dataset.name}"
    if not wanted and name != "test" and not whole:
        subject += ", which has no test set"
    return split, subject


def evaluate_run(
    run: Run, data: Path | str | None = None, *, split: str | None = None, tta: bool = False
) -> Evaluation:
    """Scores the run's weights on the test split, or else on validation. `data` is other labelled data."""
    dataset = run.dataset(data)
    for note in dataset.notes if data is not None else ():  # `train` gave those of the run's own data
        notify(note)
    own = data is None or dataset is run.own_data
    images, subject = choose_split(dataset, split, own)
    chose = run.epoch == run.progress.best_epoch and ":val_" in run.recipe.select
    if own and images is dataset.train:
        subject += ". The run learned from them, so the scores are optimistic"
    else:
        subject += ". They chose the epoch, so the scores are optimistic" * (
            own and chose and images is dataset.val
        )
        subject += caveat(run, images)
    loss, _, predicted, confidence = run.classifier.score(images)
    views = run.classifier.score(images, tta=True).predicted if tta else None
    tta_accuracy = None if views is None else proportion(int(np.sum(views == images.labels)), len(images))
    scores, metrics = Scores(images.labels, predicted, run.class_names), run.own_metrics(images)
    return Evaluation(
        which_epoch(run), dataset.name, subject, images, loss, scores, confidence, tta_accuracy, metrics
    )


def which_epoch(run: Run) -> str:
    """Says whose weights were opened."""
    kept, select = run.progress.best_epoch, run.recipe.select
    opened = (
        f"The weights of epoch {run.epoch} of {len(run.history)}" if run.epoch else "The starting weights"
    )
    if run.epoch != kept:
        opened += f". The run kept epoch {kept}"
    elif run.progress.best.get(select.partition(":")[2]) is not None:
        opened += f", chosen by {select}"
    return opened + ("." if run.result else ". The run is unfinished.")
