"""A constant schedule that leaves a mark once the first step has been taken."""

import os
from pathlib import Path


def schedule(step: int, steps: int) -> float:
    if step == 2:  # batches are prepared one step ahead
        Path(os.environ["MARK"]).touch()
    return 1.0
