"""Walks a user's folders, and tells their files from litter and from what this package wrote."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from cnn_raw.figures import is_figure

LITTER = {"__macosx", "thumbs.db", "desktop.ini", "__pycache__", "@eadir", "$recycle.bin", "lost+found"}

SPLIT_WORDS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_WORDS |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")
SPLIT_WORDS |= {"publictest": "val", "privatetest": "test"}  # FER2013's


def split_named(name: str) -> str | None:
    """The split that a name such as Train, validation or mnist_test.csv speaks of."""
    splits = {SPLIT_WORDS[word] for word in re.findall("[a-z]+", name.lower()) if word in SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else None


def first_split(names: Iterable[str]) -> str:
    """The split that the first such name speaks of, if any."""
    return next(filter(None, map(split_named, names)), "")


def splits_of_files(files: list[Path]) -> dict[Path, str]:
    """By name, as in trainLabels.csv; or by the folders that part them, as in train/0.parquet."""
    words = SPLIT_WORDS if len({file.parent for file in files}) > 1 else {}
    return {file: split_named(spaced(file.stem)) or words.get(file.parent.name.lower(), "") for file in files}


def spaced(name: str) -> str:
    """Parts words that are run together: trainLabels and Xtest become "train Labels" and "X test"."""
    return re.sub("(?<=[a-z])(?=[A-Z])|(?<=^[xyXY])(?=train|val|test)", " ", name)


def natural(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts "img2" before "img10"."""
    pieces = re.split(r"([0-9]{1,30})", name.casefold())
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], name


def receipt(path: Path, content: bytes) -> tuple[Path, bytes]:
    """A hidden file, and what it holds, that marks `path` as ours until someone edits it.

    A Kaggle submission has no room for a mark of its own, and looks just like a user's table of labels.
    """
    return path.with_name(f".{path.name}.cnn_raw"), hashlib.sha256(content).hexdigest().encode()


def has_receipt(path: Path) -> bool:
    with suppress(OSError):
        return receipt(path, b"")[0].read_bytes() == receipt(path, path.read_bytes())[1]
    return False


def is_run(entry: os.DirEntry[str]) -> bool:
    return (
        entry.is_dir() and os.access(Path(entry, "run.json"), os.F_OK) and Path(entry, "checkpoints").is_dir()
    )


def entries(folder: Path | str) -> list[os.DirEntry[str]]:
    """What a folder holds, in natural order, but for hidden files, run folders and litter."""
    with os.scandir(folder) as found:
        kept = [e for e in found if not (e.name.startswith(".") or e.name.lower() in LITTER or is_run(e))]
    return sorted(kept, key=lambda entry: natural(entry.name))


def walk(folder: Path | str, above: tuple[str, ...] = ()) -> Iterator[str]:
    """The files at any depth. Links are followed, unless they lead back up."""
    real = os.path.realpath(folder)
    if real not in above:
        for entry in entries(folder):
            if entry.is_dir():
                yield from walk(entry.path, (*above, real))
            elif entry.is_file() or not os.path.exists(entry.path):  # noqa: PTH110
                yield entry.path  # a broken link too, to be reported; reading a pipe would hang


def users_files(folder: Path | str) -> Iterator[str]:
    """`walk`, without the figures that this package drew: after `--data .` they lie among the classes."""
    for path in walk(folder):
        with suppress(OSError):  # which is for the reader to report
            if path.endswith(".png") and is_figure(Path(path)):
                continue
        yield path
