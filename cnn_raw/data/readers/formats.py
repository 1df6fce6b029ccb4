"""Chooses the reader for a path."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from cnn_raw.data.dataset import SPLITS
from cnn_raw.data.readers import archives, arrays, label_tables, tables
from cnn_raw.data.readers.cache import scratch
from cnn_raw.data.readers.cifar import layout_of, read_cifar
from cnn_raw.data.readers.files import (
    SPLIT_WORDS,
    has_receipt,
    spaced,
    split_named,
    splits_of_files,
    users_files,
    walk,
)
from cnn_raw.data.readers.idx import idx_files, read_idx
from cnn_raw.data.readers.label_tables import Index, Listing, find_listings, photos_near, read_listing
from cnn_raw.data.readers.parquet import read_parquet
from cnn_raw.data.readers.photo_sets import HOW, labelled_photos
from cnn_raw.data.readers.photos import is_photo
from cnn_raw.data.readers.pixel_csv import Unlabelled, read_csv
from cnn_raw.data.readers.reading import Ambiguous, Part, Photo, Reading, some
from cnn_raw.data.readers.shaping import shape_arrays, shape_photos
from cnn_raw.errors import UserError

STACKS = (*label_tables.SUFFIXES, *arrays.SUFFIXES, ".parquet")  # files that hold or list many images


def files_of(path: Path, reading: Reading) -> Iterable[str]:
    """Every file that reading `path` may depend on."""
    return walk(path) if path.is_dir() else [str(path), *listable_photos(path, reading)]


def listable_photos(path: Path, reading: Reading) -> list[str]:
    is_table = path.is_file() and path.name.lower().endswith(label_tables.SUFFIXES)
    return photos_near(path) if is_table and reading.layout != "plain" else []


def read_parts(path: Path, reading: Reading) -> Iterator[Part]:
    """The images at `path`, in the size and channels that `reading` asks for."""
    name = path.name.lower()
    if path.is_dir():
        return read_folder(path, reading)
    if not path.is_file():
        raise UserError(f"{path} is a pipe or a device; save the data as a file")
    if near := listable_photos(path, reading):
        root = Path(os.path.commonpath(map(os.path.dirname, near)))
        if table := read_listing(path.absolute(), Index(root, near)):
            return read_listed(table, root, near, reading)
    if name.endswith(".parquet"):
        return read_parquet(path, [path], reading)
    if name.endswith(STACKS):
        return shape_arrays(read_files([path], reading), reading)
    if name.endswith(archives.SUFFIXES):
        return read_archive(path, reading)
    if path in idx_files(path.parent).values() or layout_of(path.parent):
        raise UserError(f"{path} is one file of a data set; give its folder, {path.parent}")
    raise UserError(f"{path} is not a data set; give a folder, an archive, or a .csv, .npz, .mat or .parquet")


def read_listed(table: Listing, root: Path, near: list[str], reading: Reading) -> Iterator[Part]:
    if reading.labelled:
        photos = labelled_photos(root, near, [], reading, table)
    else:
        table.require_each_once(found := table.candidates(["test"] * len(table.files)), reading)
        photos = [Photo("test", "", paths[0]) for paths in found]
        reading.found.id_column = "ImageId" if table.heading.isdecimal() else table.heading
        reading.found.ids += table.files
    return shape_photos(photos.copy, len(photos), table.path, reading)


def read_archive(path: Path, reading: Reading) -> Iterator[Part]:
    with scratch() as private:
        archives.unpack(path, Path(private))
        try:
            yield from read_folder(Path(private), reading)
        except UserError as error:  # the user knows the archive, and not the temporary folder
            raise UserError(str(error).replace(private, str(path))) from error
        reading.found.notes = [note.replace(private, str(path)) for note in reading.found.notes]


def read_folder(root: Path, reading: Reading) -> Iterator[Part]:
    """Data files count at any depth. Beside folders of photos, or photos that a table names, they do not."""
    paths, others = list[str](), list[str]()
    for path in users_files(root):
        (paths if is_photo(path, reading) else others).append(path)
    homes = homes_of_data(root, others)
    folder, files = next(iter(homes.items()), (root, []))
    with_photos = map(Path, set(map(os.path.dirname, paths)))
    are_strays = all(
        folder.is_relative_to(f) or (not files and f.is_relative_to(folder)) for f in with_photos
    )
    may_be_listed = files and paths and reading.layout != "plain"
    if homes and are_strays and not (may_be_listed and find_listings(root, paths, others)):
        if len(homes) > 1:
            raise Ambiguous(f"{root} holds several data sets: {some([*map(str, homes)])}; give one as --data")
        if shards := [file for file in files if file.suffix.lower() == ".parquet"]:
            return read_parquet(root, shards, reading)
        read = read_cifar if layout_of(folder) else read_idx
        return shape_arrays(read_files(files, reading) if files else read(folder, reading), reading)
    if not paths:
        raise UserError(f"{root} holds no images, and no data set of a known format; {HOW}")
    photos = labelled_photos(root, paths, others, reading)
    return shape_photos(photos.copy, len(photos), root, reading)


def homes_of_data(root: Path, paths: list[str]) -> dict[Path, list[Path]]:
    """The highest folders with training data, or else with any; and their files, but for CIFAR's and IDX."""
    homes = defaultdict(list)
    for file in map(Path, paths):
        if is_data_file(file):
            is_in_split = file.parent != root and file.parent.name.lower() in SPLIT_WORDS
            homes[file.parents[is_in_split]].append(file)
    folders = map(Path, dict.fromkeys(map(os.path.dirname, paths)))
    homes |= {folder: [] for folder in folders if layout_of(folder) or idx_files(folder)}
    has_training = {f: not files or "train" in splits_of_files(files).values() for f, files in homes.items()}
    ranks = {folder: (not has_training[folder], len(folder.parts)) for folder in homes}
    best = min(ranks.values(), default=None)
    return {folder: files for folder, files in homes.items() if ranks[folder] == best}


def is_data_file(file: Path) -> bool:
    name = spaced(file.name).lower()
    if name.endswith((".npy", ".mat")):  # which may be anything, unless its name says what it is
        return bool(split_named(name) or arrays.ROLES.keys() & re.findall("[a-z]+", name))
    is_output = name == "comparison.csv" or "submission" in name or has_receipt(file)
    return name.endswith((*tables.SUFFIXES[:4], ".npz", ".parquet")) and not is_output


def read_files(files: list[Path], reading: Reading) -> Iterator[Part]:
    """Arrays, a pixel CSV, or train.csv and test.csv as in Kaggle's downloads."""
    stacks = [path for path in files if path.suffix.lower() in arrays.SUFFIXES]
    named = splits_of_files([file for file in files if file not in stacks])
    csvs = {split: [file for file in named if named[file] == split] for split in SPLITS}
    if stacks and not csvs["train"]:
        yield from arrays.read_arrays(stacks, reading)
        return
    csvs = csvs if files[1:] else {"train": files}
    if not csvs["train"] or any(paths[1:] for paths in csvs.values()):
        raise UserError(f"there are several data files, {some([*map(str, files)])}; give one of them")
    for split, paths in csvs.items():
        try:
            yield from (part for path in paths for part in read_csv(path, reading, split))
        except Unlabelled:
            if split != "test":
                raise
            reading.note(f"{paths[0].name} has no labels, so there is no test split")
