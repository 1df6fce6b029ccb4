"""From files to batches: readers, the split, the shuffler, normalizers and augmentation."""

import importlib
from typing import TYPE_CHECKING, Any

from cnn_raw.data.dataset import Dataset, Split
from cnn_raw.data.readers.framing import Framing
from cnn_raw.data.readers.inputs import Inputs, read_inputs
from cnn_raw.data.readers.load import load_dataset
from cnn_raw.data.split import split_dataset

if TYPE_CHECKING:
    from cnn_raw.data.augment import Augmentation, resize, views
    from cnn_raw.data.batches import minibatches, one_hot
    from cnn_raw.data.normalizers import (
        ZCA,
        Center,
        MinMax,
        Normalizer,
        SampleCenter,
        SampleStandard,
        Standard,
        fit_normalizer,
        restore_normalizer,
    )

__all__ = [
    "ZCA",
    "Augmentation",
    "Center",
    "Dataset",
    "Framing",
    "Inputs",
    "MinMax",
    "Normalizer",
    "SampleCenter",
    "SampleStandard",
    "Split",
    "Standard",
    "fit_normalizer",
    "load_dataset",
    "minibatches",
    "one_hot",
    "read_inputs",
    "resize",
    "restore_normalizer",
    "split_dataset",
    "views",
]


def __getattr__(name: str) -> Any:
    """Imports on first use, so that reading files does not wait for TensorFlow."""
    if name in __all__:
        for file in ("batches", "normalizers", "augment"):
            module = importlib.import_module(f"{__name__}.{file}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
