"""CIFAR-10 and CIFAR-100 folders, in the python (pickled) and the binary layout.

An image is 3,072 bytes: a red, a green and a blue plane of 32 x 32. A binary record puts its label first,
and CIFAR-100's puts a coarse label before that.
"""

import io
import pickle
import pickletools
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cnn_raw.data.limits import MAX_WHOLE_BYTES, block_rows, require_at_most
from cnn_raw.data.readers.reading import Damaged, Part, Reading, decoding, some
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
ALLOWED = {("numpy", "ndarray"), ("numpy", "dtype"), ("_codecs", "encode")} | {
    (f"numpy.{core}.{module}", name)
    for core in ("core", "_core")
    for module, name in [("multiarray", "_reconstruct"), ("multiarray", "scalar"), ("numeric", "_frombuffer")]
}


def layout_of(folder: Path) -> str | None:
    """The key in LAYOUTS of the layout that has a batch here."""
    return next((meta for meta, names in LAYOUTS.items() if any((folder / n).is_file() for n in names)), None)


def read_cifar(folder: Path, reading: Reading) -> Iterator[Part]:
    meta = layout_of(folder) or "batches.meta"
    if missing := [name for name in (meta, *LAYOUTS[meta]) if not (folder / name).is_file()]:
        raise UserError(f"{folder} is a part of a CIFAR folder, without {some(missing)}; unpack it again")
    reading.found.listed = names = class_names(folder / meta)
    reading.found.layout = "CIFAR batches"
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


class Call:
    """A call that a pickle asked for, recorded and not made: NumPy's constructors trust their arguments."""

    def __init__(self, name: str, *arguments: Any) -> None:
        self.name, self.arguments = name, arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


def unpickle(path: Path) -> dict[str, Any]:
    """The dictionary in a file written by Python 2 or 3. Nothing that it names is called."""

    class Restricted(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (module, name) not in ALLOWED:
                raise UserError(
                    f"{path} names {f'{module}.{name}'[:80]!r}, and a pickle may name only arrays; "
                    f"nothing was run. Use the official files"
                )
            return partial(Call, name)

    content = path.read_bytes()
    for opcode, argument, _ in pickletools.genops(content):  # pickle allocates what a length or slot claims
        if opcode.name.endswith("PUT") and argument > len(content):  # type: ignore[operator]
            raise pickle.UnpicklingError("a slot is out of range")
    stored = Restricted(io.BytesIO(content), encoding="latin1").load()
    return {text(key): [*map(built, v)] if isinstance(v, list) else built(v) for key, v in stored.items()}


def built(value: Any) -> Any:
    """The array, number or text that a stand-in describes."""
    if not isinstance(value, Call):
        return value
    if value.name == "encode":
        return value.arguments[0]
    if value.name == "scalar":
        (dtype, content), shape, fortran = value.arguments, (), False
    elif value.name == "_frombuffer":
        content, dtype, shape, order = value.arguments
        fortran = order == "F"
    else:
        _, shape, dtype, fortran, content = value.state
    content = built(content)
    content = content.encode("latin1") if isinstance(content, str) else content
    kind = np.dtype(text(dtype.state[1]) + text(dtype.arguments[0]))  # frombuffer refuses objects
    return np.frombuffer(content, kind).reshape(shape, order="F" if fortran else "C")


def text(value: Any) -> str:
    value = built(value)
    return value if isinstance(value, str) else value.decode(errors="replace")
