"""Arrays of images and of labels, told apart by name: in an .npz, in .npy files, or in SVHN's .mat files."""

import math
import re
import subprocess
import sys
import tokenize
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from cnn_raw.data import limits
from cnn_raw.data.dataset import SPLITS
from cnn_raw.data.limits import block_rows, require_at_most, require_images
from cnn_raw.data.readers.cache import scratch
from cnn_raw.data.readers.files import spaced, split_named, splits_of_files
from cnn_raw.data.readers.labels import classes_in
from cnn_raw.data.readers.reading import Damaged, Part, Reading, decoding, open_bytes, read_exactly, some
from cnn_raw.data.readers.values import ToPixels, Unflatten, flat_shape
from cnn_raw.errors import UserError

SUFFIXES = (".npz", ".npy", ".mat")
ROLES = dict.fromkeys(("x", "images", "imgs", "data"), "x")
ROLES |= dict.fromkeys(("y", "labels", "label", "targets"), "y")
ERRORS = (ValueError, TypeError, SyntaxError, RuntimeError, OverflowError, tokenize.TokenError)
# It runs in a process of its own, as SciPy crashes on some damaged files.
FROM_MATLAB = """
import sys, numpy, scipy.io
for name in sys.argv[2:]:
    array = scipy.io.loadmat(sys.argv[1], variable_names=[name])[name]
    array = numpy.moveaxis(array, 3, 0).copy() if name == "X" else array.ravel()
    numpy.save(name, array, allow_pickle=False)
"""

Opener = Callable[[], IO[bytes]]  # of one array in the .npy format


def read_arrays(paths: list[Path], reading: Reading) -> Iterator[Part]:
    with ExitStack() as stack:
        members = {
            (path, name): opener for path in paths for name, opener in contents(path, stack, reading).items()
        }
        roles = roles_of(list(members), reading)

        def array(role: str, split: str) -> StoredArray:
            if (role, split) not in roles:
                raise UserError(
                    f"{paths[0].parent if paths[1:] else paths[0]} has no {role}_{split}, only "
                    f"{some([name or path.name for path, name in members])}; give an .npz of x_{split} and "
                    f"y_{split}, or a folder of x_{split}.npy and y_{split}.npy"
                )
            return StoredArray(*roles[role, split], members[roles[role, split]])

        splits = [split for split in SPLITS if ("x", split) in roles] or ["train"]
        reading.found.layout = "arrays " + ", ".join(name or path.name for path, name in roles.values())
        if not reading.labelled:
            if len(splits) > 1:
                reading.note(f"of the arrays in {paths[0]}, x_{splits[-1]} was used")
            for images in read_images(array("x", splits[-1]), reading, training=False):
                yield Part("test", images, np.zeros(0))
            return
        for split in splits:
            if split == "test" and len(splits) > 1 and ("y", split) not in roles:
                reading.note("x_test has no y_test, so there is no test split")
                continue
            x, labels, start = array("x", split), read_labels(array("y", split)), 0
            if len(labels) != x.shape[0]:
                raise UserError(
                    f"{x.title} has {x.shape[0]:,} rows for {len(labels):,} labels; give one each"
                )
            for images in read_images(x, reading, training=split == "train"):
                yield Part(split, images, labels[start : start + len(images)])
                start += len(images)


def contents(path: Path, stack: ExitStack, reading: Reading) -> dict[str, Opener]:
    """A file's arrays by name. The name is empty where the file's own has to speak for it."""
    if path.suffix.lower() == ".npy":
        return {"": partial(open_bytes, path)}
    if path.suffix.lower() == ".mat":
        return matlab_arrays(path, Path(stack.enter_context(scratch())), reading)
    with decoding(path, *ERRORS):
        archive = stack.enter_context(zipfile.ZipFile(path))
    return {re.sub(r"(^arr_0)?\.npy$", "", name): partial(archive.open, name) for name in archive.namelist()}


def roles_of(members: list[tuple[Path, str]], reading: Reading) -> dict[tuple[str, str], tuple[Path, str]]:
    """("x" or "y", split) -> member. X_train, train_images and x in train.npz are all one role."""
    if len(members) == 1 and not reading.labelled:
        return {("x", "test"): members[0]}
    roles: dict[tuple[str, str], tuple[Path, str]] = {}
    in_files = splits_of_files([path for path, _ in members])
    for path, name in members:
        words = re.findall("[a-z0-9]+", spaced(name or path.stem).lower())
        kinds = {ROLES[word] for word in words if word in ROLES}
        split = split_named(spaced(name))
        has_more = name and len(words) != (2 if split else 1)  # as x_train_mean has
        split = split or (in_files[path] if len(in_files) > 1 else None)
        if not kinds or has_more or (not split and len(in_files) > 1 and "train" in in_files.values()):
            reading.note(f"the array {name or path.name!r} was not used")
        elif (other := roles.setdefault((max(kinds), split or "train"), (path, name))) != (path, name):
            both = some([f"{file} {inside}".strip() for file, inside in (other, (path, name))])
            raise UserError(f"there are two arrays for {max(kinds)}_{split or 'train'}: {both}; keep one")
    return roles


def matlab_arrays(path: Path, folder: Path, reading: Reading) -> dict[str, Opener]:
    """X, which is [H, W, C, N], and y, by way of .npy files in `folder`."""
    from scipy.io import matlab

    with decoding(path, *ERRORS, LookupError, matlab.MatReadError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        shapes = {name: shape for name, shape, _ in matlab.whosmat(path) if name in ("X", "y")}
    if len(shapes.get("X", ())) != 4:
        raise UserError(f"{path} has no images X of [H, W, C, N], as SVHN's files do; save it as an .npz")
    require_at_most(sum(map(math.prod, shapes.values())), limits.MAX_WHOLE_BYTES, f"values in {path}")
    command = [sys.executable, "-c", FROM_MATLAB, str(path.absolute()), *shapes]
    if subprocess.run(command, cwd=folder, capture_output=True).returncode:
        raise Damaged(path, "SciPy cannot read it")
    if "y" in shapes and shapes["X"][:3] == (32, 32, 3):
        labels = np.load(folder / "y.npy")
        if 10 in labels.tolist() and set(labels.tolist()) <= set(range(1, 11)):
            reading.note("the label 10 was read as the digit 0, as SVHN means it")
            np.save(folder / "y.npy", np.where(labels == 10, 0, labels))
    return {name: partial(open_bytes, folder / f"{name}.npy") for name in shapes}


class StoredArray:
    """One array in the .npy format, read a block of rows at a time and never unpickled."""

    def __init__(self, path: Path, name: str, opener: Opener) -> None:
        self.path, self.opener = path, opener
        self.title = f"{name or 'the array'} in {path}"
        with self.values():
            if self.dtype.kind not in "biufUS":
                raise UserError(
                    f"{self.title} holds {self.dtype} values, which are not read; "
                    f"save numbers, or text made with astype(str)"
                )
            if not self.shape or min(*self.shape, self.dtype.itemsize) < 1:
                raise UserError(f"{self.title} has the shape {list(self.shape)}; give one row an image")
        self.bytes = math.prod(self.shape) * self.dtype.itemsize
        require_at_most(self.bytes, limits.MAX_UNPACKED_BYTES, f"bytes of {self.title}")

    @contextmanager
    def values(self) -> Iterator[IO[bytes]]:
        """The file, just past its header."""
        with decoding(self.path, *ERRORS), self.opener() as file:
            form = np.lib.format
            read = form.read_array_header_1_0 if form.read_magic(file)[0] == 1 else form.read_array_header_2_0
            with warnings.catch_warnings(), decoding(self.path, MemoryError):  # a header may claim any length
                warnings.simplefilter("ignore")  # of a header written by Python 2
                self.shape, self.fortran, self.dtype = read(file)
            yield file

    def whole(self) -> np.ndarray:
        require_at_most(
            self.bytes, limits.MAX_WHOLE_BYTES, f"bytes of {self.title}", "save it in C order, or in part"
        )
        with self.values() as file:
            flat = np.frombuffer(read_exactly(file, self.bytes), self.dtype)
            return flat.reshape(self.shape, order="F" if self.fortran else "C")

    def blocks(self) -> Iterator[np.ndarray]:
        count, *row = self.shape
        step = block_rows(row)
        if self.fortran:  # no row is in one piece
            yield from np.split(self.whole(), range(step, count, step))
            return
        with self.values() as file:
            for start in range(0, count, step):
                content = read_exactly(file, min(step, count - start) * (self.bytes // count))
                yield np.frombuffer(content, self.dtype).reshape(-1, *row)


def read_images(x: StoredArray, reading: Reading, training: bool) -> Iterator[np.ndarray]:
    if x.dtype.kind in "US":
        raise UserError(f"{x.title} holds text; give pixels as numbers")
    arrange, to_pixels, start = arrangement(x, reading), ToPixels(x.blocks, reading, training), 0

    def place(row: int, *rest: int) -> str:
        return f"{[start + row, *rest]} of {x.title}"

    for block in x.blocks():
        yield arrange(to_pixels(block, place))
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
    return np.array(classes_in(texts, lambda k: f"row {first[k]} of {y.title}"))[which]
