"""How far a run has come."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, SupportsFloat

LOSSES_AN_EPOCH = 20  # rows of losses.jsonl


@dataclass
class Progress:
    """With the variables, this is all that a resumed run needs: random draws follow from `step`."""

    step: int = 0  # steps taken
    history: list[dict[str, Any]] = field(default_factory=list)  # the rows of metrics.jsonl
    layers: str = ""  # the text of layers.jsonl
    epoch_seconds: float = 0.0  # spent on the steps of the unfinished epoch
    total_seconds: float = 0.0
    sums: dict[str, float] = field(default_factory=dict)  # of the unfinished epoch's images, and its measures
    losses: str = ""  # the text of losses.jsonl
    images_since_loss_row: int = 0
    loss_since_loss_row: float = 0.0  # summed over those images
    step_attributes: dict[str, Any] = field(default_factory=dict)  # the plain ones that after_epoch has set
    best_epoch: int = 0
    best_is_outdated: bool = False  # the math has been changed on purpose since that epoch

    def __post_init__(self) -> None:
        self.unread: list[tuple[int, float | None, Mapping[str, SupportsFloat]]] = []

    def add_step(self, images: int, means: Mapping[str, SupportsFloat], steps_per_epoch: int) -> None:
        """Counts a step. Its means are read later, since reading makes the host wait for the device."""
        self.step += 1
        ends_row = self.step * LOSSES_AN_EPOCH % steps_per_epoch < LOSSES_AN_EPOCH
        self.unread.append((images, self.step / steps_per_epoch if ends_row else None, means))

    def epoch_means(self) -> dict[str, float]:
        """Each measure's mean over the unfinished epoch's images."""
        for images, epoch, means in self.unread:
            for name, mean in {"images": 1, **means}.items():
                self.sums[name] = self.sums.get(name, 0) + images * float(mean)
            self.images_since_loss_row += images
            self.loss_since_loss_row += images * float(means["train_loss"])
            if epoch:
                loss = self.loss_since_loss_row / self.images_since_loss_row
                self.losses += json.dumps({"epoch": round(epoch, 6), "train_loss": loss}) + "\n"
                self.images_since_loss_row, self.loss_since_loss_row = 0, 0.0
        self.unread.clear()
        return {name: total / self.sums["images"] for name, total in self.sums.items() if name != "images"}

    @property
    def loss_rows(self) -> list[dict[str, float]]:
        return [json.loads(line) for line in self.losses.splitlines()]

    def add_epoch(self, row: dict[str, Any]) -> None:
        self.history.append(row)
        self.sums, self.epoch_seconds = {}, 0.0

    def is_finished(self, epochs: int, patience: int, min_delta: float) -> bool:
        return len(self.history) >= epochs or (patience > 0 and self.stale_epochs(min_delta) >= patience)

    @property
    def best(self) -> dict[str, Any]:
        return self.history[self.best_epoch - 1]

    def choose(self, row: Mapping[str, Any], select: str) -> bool:
        """Makes `row` the best if `select` prefers it. The lower validation loss breaks a tie.

        While the key has no value, as with no validation split, the last epoch is the best.
        """
        side, _, key = select.partition(":")

        def rank(row: Mapping[str, Any]) -> tuple[float, float]:
            return row[key] if side == "max" else -row[key], -(row["val_loss"] or 0)

        unrivalled = not self.best_epoch or self.best_is_outdated or self.best.get(key) is None
        if unrivalled or (row.get(key) is not None and rank(row) > rank(self.best)):
            self.best_epoch, self.best_is_outdated = row["epoch"], False
        return self.best_epoch == row["epoch"]

    def stale_epochs(self, min_delta: float) -> int:
        """Epochs since the validation loss last fell by more than `min_delta`."""
        lowest, stale = math.inf, 0
        for row in self.history:
            lowest, stale = (
                (row["val_loss"], 0) if row["val_loss"] < lowest - min_delta else (lowest, stale + 1)
            )
        return stale
