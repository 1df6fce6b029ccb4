"""A decoded data set as one file: raw pixels, then an index as .npz, then the index's offset in 8 bytes."""

import io
import json
import math
import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np

from cnn_raw.data.dataset import SPLITS, Dataset, Split
from cnn_raw.data.limits import MAX_CLASSES, MAX_IMAGES, require_at_most
from cnn_raw.data.pixel_file import PixelFile, hash_images
from cnn_raw.data.reading import Part, Reading
from cnn_raw.errors import UserError

CHECK_BYTES = 2**17  # read at a time, so that they stay in the processor's cache


def write_store(file: IO[bytes], parts: Iterable[Part], reading: Reading, source: Path, stamp: str) -> None:
    """Classes are numbered as they turn up; `labels.py` puts them in order."""
    numbers: dict[str, int] = {}
    splits, labels, hashes = [], [], []
    shape, count, crc = None, 0, 0
    for split, images, names in parts:
        shape, count = shape or images.shape[1:], count + len(images)
        if images.shape[1:] != shape:
            raise UserError(
                f"{source} has images of {list(shape)} and {split} images of {list(images.shape[1:])}; "
                f"save them all in one shape"
            )
        distinct, which = np.unique(names, return_inverse=True)
        labels.append(
            np.array([numbers.setdefault(str(name), len(numbers)) for name in distinct], "i4")[which]
        )
        require_at_most(count, MAX_IMAGES, f"images in {source}")
        require_at_most(
            len(numbers), MAX_CLASSES, f"classes in {source}", "check that the labels are classes"
        )
        splits.append(np.full(len(images), SPLITS.index(split), np.uint8))
        hashes.append(hash_images(images))
        file.write(content := np.ascontiguousarray(images).data)
        crc = zlib.crc32(content, crc)
    if not count:
        raise UserError(f"{source} holds no images; give data with at least one")
    about: dict[str, Any] = {"source": str(source.resolve()), "stamp": stamp, "shape": shape, "crc": crc}
    about |= {"found": list(numbers), "listed": reading.class_names, "notes": reading.notes}
    index = io.BytesIO()
    np.savez(index, json.dumps(about).encode(), *map(np.concatenate, (splits, labels, hashes)))
    file.write(index.getvalue() + file.tell().to_bytes(8, "little"))
    file.flush()
    os.fsync(file.fileno())


def read_index(file: IO[bytes]) -> tuple[dict[str, Any], Any]:
    """What `write_store` noted, and its arrays, which load on use."""
    end = file.seek(-8, os.SEEK_END)
    start = int.from_bytes(file.read(8), "little")
    file.seek(min(start, end))
    arrays = np.load(io.BytesIO(file.read()[:-8]))
    return json.loads(arrays["arr_0"].item()), arrays


def is_intact(path: Path, stamp: str) -> bool:
    """Whether the file was made from the source as `stamp` finds it, and no pixel has changed since."""
    with path.open("rb") as file:
        about, arrays = read_index(file)
        if not stamp or about["stamp"] != stamp:
            return False
        size, crc = len(arrays["arr_1"]) * math.prod(about["shape"]), 0
        file.seek(0)
        for start in range(0, size, CHECK_BYTES):
            crc = zlib.crc32(file.read(min(CHECK_BYTES, size - start)), crc)
    return crc == about["crc"]


def open_store(path: Path) -> tuple[Dataset, dict[str, Any]]:
    """A split that the source lacks is empty, and the classes are in the order found."""
    file = path.open("rb", buffering=0)
    try:
        about, arrays = read_index(file)
        splits, labels, hashes = (arrays[f"arr_{i}"] for i in (1, 2, 3))
    except BaseException:
        file.close()
        raise
    whole = Split(PixelFile(file, (len(labels), *about["shape"]), hashes), labels)
    train, val, test = (whole.subset(np.flatnonzero(splits == i)) for i in range(len(SPLITS)))
    return Dataset("", train, val, test, tuple(about["found"]), notes=tuple(about["notes"])), about
