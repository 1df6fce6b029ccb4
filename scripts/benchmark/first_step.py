"""A constant schedule that leaves a mark once the first step has been taken."""

import os
from pathlib import Path


def schedule(step: int, steps: int) -> float:
    if step == 3:  # the batches before this one are prepared during the first step
        Path(os.environ["MARK"]).touch()
    return 1.0
