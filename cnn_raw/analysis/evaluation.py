"""Scores a run on held-out images."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cnn_raw.analysis.scores import Estimate, Scores, percent, proportion
from cnn_raw.data import Dataset, Split
from cnn_raw.errors import UserError
from cnn_raw.experiment.run import Run
from cnn_raw.experiment.splits import is_at_hand
from cnn_raw.text import format_table, printable, shorten

MOST_COLUMNS = 20  # of a confusion matrix on the terminal


@dataclass(frozen=True)
class Evaluation:
    """`print` shows all of it. Everything but `tta_accuracy` comes from one view of each image."""

    subject: str  # which images were scored, in words
    split: Split
    loss: float  # mean cross-entropy
    scores: Scores
    confidence: np.ndarray  # [N], the probability given to the predicted class
    tta_accuracy: Estimate | None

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
        return "\n\n".join([printable(self.subject), *tables, confusion])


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
    if own and name != "test":
        subject += ". They chose the epoch" if name == "val" else ". The run learned from them"
        subject += ", so the scores are optimistic"
    return split, subject


def overlap(run: Run, images: Split) -> str:
    """What to add to the subject if the run was trained on some of `images`, pixel for pixel."""
    with suppress(UserError, OSError):
        if run.own_data or is_at_hand(run.recipe.data):
            seen = int(np.isin(images.hashes(), run.dataset().train.hashes()).sum())
            return f". The run was trained on {seen:,} of them, which flatters the scores" if seen else ""
    return ". The run's own data is not at hand, so its training images may be among them"


def evaluate_run(
    run: Run, data: Path | str | None = None, *, split: str | None = None, tta: bool = False
) -> Evaluation:
    """Scores the best weights on the test split, or else on validation. `data` is other labelled data."""
    dataset = run.dataset(data)
    own = data is None or dataset.fingerprint() == run.info["fingerprint"]
    images, subject = choose_split(dataset, split, own)
    if not (own and images is dataset.train):
        subject += overlap(run, images)
    loss, _, predicted, confidence = run.classifier.score(images)
    views = run.classifier.score(images, tta=True).predicted if tta else None
    tta_accuracy = None if views is None else proportion(int(np.sum(views == images.labels)), len(images))
    scores = Scores(images.labels, predicted, run.class_names)
    return Evaluation(subject, images, loss, scores, confidence, tta_accuracy)
