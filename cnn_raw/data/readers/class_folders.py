"""Works out each photo's split and class from the folders that it is in."""

import os
from collections import defaultdict
from pathlib import Path
from typing import TypeAlias

from cnn_raw.data.dataset import SPLITS
from cnn_raw.data.files import split_named, walk
from cnn_raw.data.photos import is_photo
from cnn_raw.data.reading import Reading, some
from cnn_raw.errors import UserError

Photos: TypeAlias = list[tuple[list[str], str]]  # the folders that lead to a photo, and its path
LAYOUT = "give each class its own folder, as in photos/cats/1.jpg or photos/train/cats/1.jpg"


def find_photos(folder: Path, reading: Reading) -> list[str]:
    photos, others = list[str](), list[str]()
    for path in walk(folder):
        (photos if is_photo(path) else others).append(path)
    if others:
        reading.note(f"passed over, as they are not images: {some([Path(path).name for path in others])}")
    return photos


def labelled_photos(root: Path, reading: Reading) -> list[tuple[str, str, str]]:
    """(split, class, path) for each photo."""
    depth = len(root.parts)
    folders = by_folder([([*Path(path).parts[depth:-1]], path) for path in find_photos(root, reading)])
    if not folders:
        raise UserError(f"{root} holds no images, CIFAR or IDX files, or pixel CSV; {LAYOUT}")
    found: list[tuple[str, str, str]] = []
    for split, photos in splits_of(root, folders, reading).items():
        classes = by_folder(photos)
        loose = classes.pop("", [])
        if not classes and (split != "test" or not found):
            raise UserError(f"the {split} images in {root} are in no class folders; {LAYOUT}")
        if loose:
            reading.note(f"left out, as they are in no class folder: {some([path for _, path in loose], 3)}")
        found += [(split, name, path) for name, members in classes.items() for _, path in members]
    return found


def by_folder(photos: Photos) -> dict[str, Photos]:
    """Goes one level down. Photos that lie at this level are under ""."""
    folders = defaultdict(list)
    for way, path in photos:
        folders[way[0] if way else ""].append((way[1:], path))
    return dict(folders)


def splits_of(root: Path, folders: dict[str, Photos], reading: Reading) -> dict[str, Photos]:
    """A folder named train may also be a class, beside car and plane. Then it holds photos, not folders."""
    named = {name: split for name in folders if (split := split_named(name))}
    nested = [name for name in named if by_folder(folders[name]).keys() - {""}]
    others = [name for name in folders if name and name not in named]
    held_out = [name for name, split in named.items() if split != "train" and name.isalpha()]
    inside_train = root.name.lower() == "train"  # where valid, beside invalid, is a class
    if not named or (others and not nested and (inside_train or not held_out)):
        return {"train": [([name, *way], path) for name, photos in folders.items() for way, path in photos]}
    if (others and len(named) == 1) or len(set(named.values())) < len(named):
        raise UserError(
            f"{root} has {some([*named, *others])}, which could be splits or classes; "
            f"keep only train, val and test in it or, if all are classes, move them into a train folder"
        )
    if others or "" in folders:
        reading.note(
            f"left out, as they are in no split: {some([n or os.curdir for n in folders if n not in named])}"
        )
    splits = {}
    for name in sorted(named, key=lambda name: SPLITS.index(named[name])):
        inner = by_folder(folders[name])
        splits[named[name]] = inner[name] if inner.keys() == {name} else folders[name]  # as in train/train/
    return splits
