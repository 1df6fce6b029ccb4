"""An .npz of x_train and y_train, and optionally x_val, y_val, x_test and y_test."""

import re
import sys
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from cnn_raw.data.dataset import SPLITS
from cnn_raw.data.files import split_named
from cnn_raw.data.limits import require_images
from cnn_raw.data.readers.npy import ERRORS, StoredArray
from cnn_raw.data.reading import Damaged, Part, Reading, decoding, some
from cnn_raw.data.values import Unflatten, as_pixels, class_name, flat_shape, pixel_scale
from cnn_raw.errors import UserError

ROLES = {"x": "x", "images": "x", "data": "x", "y": "y", "labels": "y", "targets": "y"}


def read_npz(path: Path, reading: Reading) -> Iterator[Part]:
    with decoding(path, *ERRORS):
        archive = zipfile.ZipFile(path)
    with archive:
        members = roles(path, archive.namelist(), reading)

        def array(role: str, split: str) -> StoredArray:
            if (role, split) not in members:
                raise UserError(
                    f"{path} has no {role}_{split}, only {some([n[:-4] for n in archive.namelist()])}; "
                    f"save it with np.savez(path, x_{split}=images, y_{split}=labels)"
                )
            return StoredArray(path, members[role, split][:-4], partial(archive.open, members[role, split]))

        splits = [split for split in SPLITS if ("x", split) in members] or ["train"]
        if not reading.labelled:
            if len(splits) > 1:
                reading.note(f"of the arrays in {path}, x_{splits[-1]} was used")
            yield from unlabelled(array("x", splits[-1]), reading)
            return
        for split in splits:
            if split == "test" and len(splits) > 1 and ("y", split) not in members:
                reading.note("x_test has no y_test, so there is no test split")
                continue
            x, labels, start = array("x", split), read_labels(array("y", split)), 0
            if len(labels) != x.shape[0]:
                raise UserError(
                    f"{x.title} has {x.shape[0]:,} rows for {len(labels):,} labels; give one each"
                )
            for images in read_images(x, reading):
                yield Part(split, images, labels[start : start + len(images)])
                start += len(images)


def read_npy(path: Path, reading: Reading) -> Iterator[Part]:
    if reading.labelled:
        raise UserError(f"{path} has no labels; use np.savez(path, x_train=images, y_train=labels)")
    yield from unlabelled(StoredArray(path, "the array", lambda: path.open("rb")), reading)


def unlabelled(x: StoredArray, reading: Reading) -> Iterator[Part]:
    return (Part("test", images, np.zeros(0)) for images in read_images(x, reading))


def roles(path: Path, names: list[str], reading: Reading) -> dict[tuple[str, str], str]:
    """("x" or "y", split) -> member. X_train, train_x and train_images are all the same role."""
    if len(names) == 1 and not reading.labelled:
        return {("x", "test"): names[0]}
    members: dict[tuple[str, str], str] = {}
    for name in names:
        words = re.findall("[a-z0-9]+", name.lower().removesuffix(".npy"))
        role, split = next((ROLES[word] for word in words if word in ROLES), None), split_named(name)
        if role is None or len(words) != (2 if split else 1):
            reading.note(f"the array {name[:-4]!r} was not used")
        elif members.setdefault((role, split or "train"), name) != name:
            raise UserError(f"{path} has two arrays for {role}_{split or 'train'}; keep one")
    return members


def read_images(x: StoredArray, reading: Reading) -> Iterator[np.ndarray]:
    if x.dtype.kind in "US":
        raise UserError(f"{x.title} holds text; give pixels as numbers")
    arrange, start = arrangement(x, reading), 0
    scale = pixel_scale(x.blocks(), reading)

    def place(row: int, *rest: int) -> str:
        return f"{[start + row, *rest]} of {x.title}"

    for block in x.blocks():
        yield arrange(as_pixels(block, scale, place))
        start += len(block)


def arrangement(x: StoredArray, reading: Reading) -> Callable[[np.ndarray], np.ndarray]:
    """What makes [n, H, W, C] of a block."""
    count, *row = x.shape
    match row:
        case [values] if shape := flat_shape(values, reading):
            require_images(count, shape, x.title)
            return Unflatten(shape, reading)
        case [height, width] if width > 3:  # else one colour image, with no N
            require_images(count, (height, width, 1), x.title)
            return lambda block: block[..., None]
        case [first, height, last] if first != last and {first, last} != {1, 3}:
            require_images(count, (height, max(first, last), min(first, last)), x.title)
            return lambda block: block.transpose(0, 2, 3, 1) if first < last else block
    raise UserError(
        f"{x.title} has the shape {list(x.shape)}, which does not show height, width and channels; "
        f"save it as [N, H, W, C]"
    )


def read_labels(y: StoredArray) -> np.ndarray:
    """Class names [N], from [N], [N, 1] or one-hot [N, classes]."""
    labels = y.whole()
    if labels.dtype.kind == "U" and labels.ravel().view(labels.dtype.byteorder + "u4").max() > sys.maxunicode:
        raise Damaged(y.path, "its labels are garbled")
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if labels.ndim == 2 and labels.dtype.kind in "biuf":
        ones = np.count_nonzero(labels == 1, 1)
        if (ones == 1).all() and (np.count_nonzero(labels, 1) == 1).all():
            labels = labels.argmax(1)
    if labels.ndim != 1:
        raise UserError(
            f"{y.title} has the shape {list(y.shape)} and is not one-hot; give one class an image"
        )
    with decoding(y.path, ValueError):  # bytes that are no text
        distinct, first, which = np.unique(labels, return_index=True, return_inverse=True)
        texts = [label.decode() if isinstance(label, bytes) else str(label) for label in distinct.tolist()]
    names = []
    for text, row in zip(texts, first, strict=True):
        try:
            names.append(class_name(text))
        except ValueError as error:
            raise UserError(f"row {row} of {y.title}: {error}; give each image a class") from None
    return np.array(names)[which]
