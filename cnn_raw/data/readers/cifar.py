"""CIFAR-10 and CIFAR-100 folders, in the python (pickled) and the binary layout.

An image is 3,072 bytes: a red, a green and a blue plane of 32 x 32. A binary record puts its label first,
and CIFAR-100's puts a coarse label before that.
"""

import pickle
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cnn_raw.data.limits import MAX_WHOLE_BYTES, block_rows, require_at_most
from cnn_raw.data.readers.unpickle import text, unpickle
from cnn_raw.data.reading import Damaged, Part, Reading, decoding, some
from cnn_raw.errors import UserError

VALUES = 3 * 32 * 32
TEN = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
LAYOUTS = {  # the file of class names -> the batches, with the test batch last
    "batches.meta": TEN,
    "batches.meta.txt": [f"{name}.bin" for name in TEN],
    "meta": ["train", "test"],
    "fine_label_names.txt": ["train.bin", "test.bin"],
}
PICKLE_ERRORS = (pickle.UnpicklingError, ValueError, TypeError, LookupError, AttributeError, OverflowError)


def layout_of(folder: Path) -> str | None:
    """The key in LAYOUTS of the layout that has a batch here."""
    return next((meta for meta, names in LAYOUTS.items() if any((folder / n).is_file() for n in names)), None)


def read_cifar(folder: Path, reading: Reading) -> Iterator[Part]:
    meta = layout_of(folder) or "batches.meta"
    if missing := [name for name in (meta, *LAYOUTS[meta]) if not (folder / name).is_file()]:
        raise UserError(f"{folder} is a part of a CIFAR folder, without {some(missing)}; unpack it again")
    reading.class_names = names = class_names(folder / meta)
    for name in LAYOUTS[meta]:
        path = folder / name
        for flat, labels in binary(path) if path.suffix == ".bin" else pickled(path):
            if not 0 <= labels.min() <= labels.max() < len(names):
                raise Damaged(path, f"a label is not one of the {len(names)} classes in {meta}")
            images = flat.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
            yield Part("test" if "test" in name else "train", images.copy(), np.array(names)[labels])


def class_names(path: Path) -> tuple[str, ...]:
    require_at_most(path.stat().st_size, MAX_WHOLE_BYTES, f"bytes in {path}")
    with decoding(path, *PICKLE_ERRORS):
        if path.suffix == ".txt":
            names = [line.strip() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
        else:
            meta = unpickle(path)
            names = [*map(text, meta["label_names" if "label_names" in meta else "fine_label_names"])]
    if len(set(names)) < len(names):
        raise Damaged(path, "it names a class twice")
    return tuple(names)


def pickled(path: Path) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    require_at_most(path.stat().st_size, MAX_WHOLE_BYTES, f"bytes in {path}", "use the binary layout")
    with decoding(path, *PICKLE_ERRORS):
        batch = unpickle(path)
        flat, labels = batch["data"], np.array(batch["labels" if "labels" in batch else "fine_labels"])
        if (flat.dtype, flat.shape) != (np.uint8, (len(labels), VALUES)):
            raise ValueError(f"its data is not uint8 [{len(labels)}, {VALUES}]")
        if labels.ndim != 1 or labels.dtype.kind not in "iu" or not labels.size:
            raise ValueError("its labels are not a list of whole numbers")
    yield flat, labels


def binary(path: Path) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    record = VALUES + (1 if "batch" in path.name else 2)
    if path.stat().st_size % record or not path.stat().st_size:
        raise Damaged(path, f"it is not made of records of {record} bytes")
    with path.open("rb") as file:
        while block := file.read(record * block_rows([record])):
            records = np.frombuffer(block, np.uint8).reshape(-1, record)
            yield records[:, -VALUES:], records[:, -VALUES - 1]
