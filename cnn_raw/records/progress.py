"""How far a run has come."""

import math
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Progress:
    """With the variables, this is all that a resumed run needs: random draws follow from `step`."""

    step: int = 0  # steps taken
    history: list[dict[str, Any]] = field(default_factory=list)  # the rows of metrics.jsonl
    layers: str = ""  # the text of layers.jsonl
    epoch_seconds: float = 0.0  # spent on the steps of the unfinished epoch
    total_seconds: float = 0.0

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
