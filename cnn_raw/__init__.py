"""Convolutional networks in low-level TensorFlow, with the math written out."""

import importlib
from typing import Any

from cnn_raw import startup
from cnn_raw.recipes import Recipe, preset

__version__ = "0.2.0"
__all__ = ["Recipe", "fit", "load_run", "preset"]


def __getattr__(name: str) -> Any:
    """Imports TensorFlow only for the names that need it, so that `--help` answers at once."""
    homes = {"fit": "cnn_raw.experiment.fit", "load_run": "cnn_raw.experiment.run"}
    if name not in homes:
        raise AttributeError(f"module 'cnn_raw' has no attribute {name!r}")
    startup.import_tensorflow()
    return getattr(importlib.import_module(homes[name]), name)
