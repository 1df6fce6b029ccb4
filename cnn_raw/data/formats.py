"""Chooses the reader for a path."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from cnn_raw.data import archives
from cnn_raw.data.cache import scratch_folder
from cnn_raw.data.dataset import SPLITS
from cnn_raw.data.files import entries, split_named, walk
from cnn_raw.data.limits import block_rows
from cnn_raw.data.photos import SUFFIXES, conform
from cnn_raw.data.readers.cifar import layout_of, read_cifar
from cnn_raw.data.readers.csv_layout import Unlabelled
from cnn_raw.data.readers.idx import idx_files, read_idx
from cnn_raw.data.readers.image_folder import read_image_folder
from cnn_raw.data.readers.npz import read_npy, read_npz
from cnn_raw.data.readers.pixel_csv import read_csv
from cnn_raw.data.reading import Part, Reading
from cnn_raw.errors import UserError

TABLES = tuple(kind + packing for kind in (".csv", ".tsv", ".txt") for packing in ("", ".gz"))
ARRAYS = (".npz", ".npy")


def read_parts(path: Path, reading: Reading) -> Iterator[Part]:
    """The images at `path`, in the size and channels that `reading` asks for."""
    for part in read_folder(path, reading) if path.is_dir() else read_file(path, reading):
        _, height, width, channels = part.images.shape
        size = reading.size or (height, width)
        shape = (size[0], size[1], reading.channels or channels)
        if shape == (height, width, channels):
            yield part
            continue
        reading.note(f"images of {height}x{width}x{channels} were brought to {'x'.join(map(str, shape))}")
        for start in range(0, len(part.images), step := block_rows(shape)):
            rows = slice(start, start + step)
            yield Part(
                part.split, conform(part.images[rows], shape, reading.keep_proportions), part.labels[rows]
            )


def read_file(path: Path, reading: Reading) -> Iterator[Part]:
    name = path.name.lower()
    if not path.is_file():
        raise UserError(f"{path} is a pipe or a device; save the data as a file")
    if name.endswith(TABLES):
        return read_csv(path, reading)
    if name.endswith(ARRAYS):
        return (read_npz if name.endswith(".npz") else read_npy)(path, reading)
    if name.endswith(archives.SUFFIXES):
        return read_archive(path, reading)
    if path in idx_files(path.parent).values() or layout_of(path.parent):
        raise UserError(f"{path} is one file of a data set; give its folder, {path.parent}")
    raise UserError(
        f"{path} is not a data set; give a .csv, an .npz, an archive, or a folder of class folders"
    )


def read_archive(path: Path, reading: Reading) -> Iterator[Part]:
    with tempfile.TemporaryDirectory(".part", dir=scratch_folder()) as private:
        archives.unpack(path, Path(private))
        try:
            yield from read_folder(Path(private), reading)
        except UserError as error:  # the user knows the archive, and not the temporary folder
            raise UserError(str(error).replace(private, str(path))) from error
        reading.notes[:] = [note.replace(private, str(path)) for note in reading.notes]


def read_folder(folder: Path, reading: Reading) -> Iterator[Part]:
    if layout_of(folder):
        return read_cifar(folder, reading)
    if idx_files(folder):
        return read_idx(folder, reading)
    inside = [Path(entry) for entry in entries(folder)]
    folders = [path for path in inside if path.is_dir()]
    data = [path for path in inside if path.name.lower().endswith((*TABLES[:4], ".npz")) and path.is_file()]
    if data and any(path.lower().endswith(SUFFIXES) for f in folders for path in walk(f)):
        data = []  # beside photos, a table only describes them
    if len(folders) == 1 and is_wrapper(folders[0]) and "train" not in [split_named(f.name) for f in data]:
        return read_folder(folders[0], reading)
    if data:
        return read_file(data[0], reading) if len(data) == 1 else read_tables(folder, data, reading)
    return read_image_folder(folder, reading)


def is_wrapper(folder: Path) -> bool:
    """A lone folder around the data, as archives have, and not the only class."""
    if folder.parent.resolve().is_relative_to(folder.resolve()):  # a link back up
        return False
    inside = entries(folder)
    photos = any(entry.name.lower().endswith(SUFFIXES) for entry in inside)
    return not photos or sum(entry.is_dir() for entry in inside) > 1


def read_tables(folder: Path, files: list[Path], reading: Reading) -> Iterator[Part]:
    """A folder of train.csv and test.csv, as Kaggle's downloads are."""
    tables = {split: [path for path in files if split_named(path.name) == split] for split in SPLITS}
    if not tables["train"] or any(len(t) > 1 or t[0].suffix.lower() == ".npz" for t in tables.values() if t):
        raise UserError(f"{folder} holds several data files; give one of them, such as {files[0]}")
    for split, paths in tables.items():
        for path in paths:
            try:
                yield from read_csv(path, reading, split)
            except Unlabelled:
                if split != "test":
                    raise
                reading.note(f"{path.name} has no labels, so there is no test split")
