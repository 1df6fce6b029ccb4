"""How far a run has come."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, SupportsFloat


@dataclass
class Progress:
    """With the variables, this is all that a resumed run needs: random draws follow from `step`."""

    step: int = 0  # steps taken
    history: list[dict[str, Any]] = field(default_factory=list)  # the rows of metrics.jsonl
    layers: str = ""  # the text of layers.jsonl
    epoch_seconds: float = 0.0  # spent on the steps of the unfinished epoch
    total_seconds: float = 0.0
    sums: dict[str, float] = field(default_factory=dict)  # of the unfinished epoch's images, and its measures

    def __post_init__(self) -> None:
        self.unread: list[tuple[int, Mapping[str, SupportsFloat]]] = []

    def add_step(self, images: int, means: Mapping[str, SupportsFloat]) -> None:
        """Counts a step. Its means are read later, since reading makes the host wait for the device."""
        self.step += 1
        self.unread.append((images, means))

    def epoch_means(self) -> dict[str, float]:
        """Each measure's mean over the unfinished epoch's images."""
        for images, means in self.unread:
            for name, mean in {"images": 1, **means}.items():
                self.sums[name] = self.sums.get(name, 0) + images * float(mean)
        self.unread.clear()
        return {name: total / self.sums["images"] for name, total in self.sums.items() if name != "images"}

    def add_epoch(self, row: dict[str, Any]) -> None:
        self.history.append(row)
        self.sums, self.epoch_seconds = {}, 0.0

    def is_finished(self, epochs: int, patience: int, min_delta: float) -> bool:
        return len(self.history) >= epochs or (patience > 0 and self.stale_epochs(min_delta) >= patience)

    @property
    def best(self) -> dict[str, Any]:
        """The row of highest validation accuracy, then lowest loss. With no validation, the last."""
        if self.history[-1]["val_accuracy"] is None:
            return self.history[-1]
        return max(self.history, key=lambda row: (row["val_accuracy"], -row["val_loss"]))

    def stale_epochs(self, min_delta: float) -> int:
        """Epochs since the validation loss last fell by more than `min_delta`."""
        lowest, stale = math.inf, 0
        for row in self.history:
            lowest, stale = (
                (row["val_loss"], 0) if row["val_loss"] < lowest - min_delta else (lowest, stale + 1)
            )
        return stale
