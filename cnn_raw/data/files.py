"""Walks a user's folders."""

import os
import re
from collections.abc import Iterator
from itertools import filterfalse
from pathlib import Path

LITTER = {"__macosx", "thumbs.db", "desktop.ini", "__pycache__", "@eadir", "$recycle.bin", "lost+found"}

SPLIT_WORDS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_WORDS |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")


def split_named(name: str) -> str | None:
    """The split that a name such as Train, validation or mnist_test.csv speaks of."""
    splits = {SPLIT_WORDS[word] for word in re.findall("[a-z]+", name.lower()) if word in SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else None


def natural(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts "img2" before "img10"."""
    pieces = re.split(r"([0-9]{1,30})", name.casefold())
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], name


def is_output(entry: os.DirEntry[str]) -> bool:
    """A folder that cnn_raw wrote. After `--data .` it lies among the classes, with figures in it."""
    if not entry.is_dir():
        return False
    if entry.name == "runs":  # which may also be a class; a run that has just begun is an empty folder
        return all(
            e.is_dir() and (e.name in ("describe", "compare") or not entries(e.path))
            for e in entries(entry.path)
        )
    return os.access(Path(entry, "run.json"), os.F_OK) and Path(entry, "checkpoints").is_dir()


def entries(folder: Path | str) -> list[os.DirEntry[str]]:
    """What a folder holds, in natural order, but for hidden files and what programs leave behind."""
    with os.scandir(folder) as found:
        kept = [e for e in found if not e.name.startswith(".") and e.name.lower() not in LITTER]
    return sorted(filterfalse(is_output, kept), key=lambda entry: natural(entry.name))


def walk(folder: Path | str, above: tuple[str, ...] = ()) -> Iterator[str]:
    """The files at any depth. Links are followed, unless they lead back up."""
    real = os.path.realpath(folder)
    if real not in above:
        for entry in entries(folder):
            if entry.is_dir():
                yield from walk(entry.path, (*above, real))
            elif entry.is_file() or not os.path.exists(entry.path):  # noqa: PTH110
                yield entry.path  # a broken link too, to be reported; reading a pipe would hang
