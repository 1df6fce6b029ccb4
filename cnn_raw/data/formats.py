"""Chooses the reader for a path."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cnn_raw.data.readers.cifar import layout_of, read_cifar
from cnn_raw.data.readers.idx import read_idx
from cnn_raw.data.reading import Part, Reading


def read_parts(path: Path, reading: Reading) -> Iterator[Part]:
    if path.is_file():
        with np.load(path) as a:
            yield from (Part(s, a[f"x_{s}"][..., None], a[f"y_{s}"]) for s in ("train", "test"))
    else:
        yield from (read_cifar if layout_of(path) else read_idx)(path, reading)
