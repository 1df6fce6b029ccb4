"""Decodes a source once, and again when any of its files changes."""

import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from cnn_raw.data.dataset import Dataset
from cnn_raw.data.files import walk
from cnn_raw.data.reading import STREAM_ERRORS, Part, Reading
from cnn_raw.data.store import is_intact, open_store, read_index, write_store

VERSION = 1  # raise it when a reader starts to give other pixels for the same file
DAY = 24 * 3600
KEEP_DAYS = 30
# File times can be as coarse as two seconds, so a file this young may change again without a sign.
SETTLE_SECONDS = 2.0
UNUSABLE = (OSError, ValueError, KeyError, NotImplementedError, RuntimeError, *STREAM_ERRORS)


def data_home() -> Path:
    """$CNN_RAW_DATA, or else the user's cache folder."""
    if chosen := os.environ.get("CNN_RAW_DATA"):
        return Path(chosen).expanduser()
    import pooch

    return Path(pooch.os_cache("cnn_raw"))


def scratch_folder() -> Path | None:
    """Where decoded data goes. None, for the system's temporary folder, if the data folder is read-only."""
    folder = data_home() / "decoded"
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder if folder.is_dir() and os.access(folder, os.W_OK) else None


def stamp_of(source: Path) -> str:
    """A hash of every file's name, size and times, or "" while a file is too young to trust."""
    digest, newest = hashlib.sha256(), 0.0
    for name in walk(source) if source.is_dir() else [str(source)]:
        digest.update(os.fsencode(name))
        with suppress(OSError):  # a broken link is the reader's to report
            status = os.stat(name)  # noqa: PTH116 (a Path for each of a million files is slow)
            digest.update(repr((status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
            newest = max(newest, status.st_ctime)
    return digest.hexdigest() if abs(time.time() - newest) >= SETTLE_SECONDS else ""


def decoded(
    source: Path, reading: Reading, read: Callable[[Path, Reading], Iterable[Part]]
) -> tuple[Dataset, tuple[str, ...]]:
    """The data, as `open_store` gives it, and the class names that its format lists."""
    folder, stamp = scratch_folder(), stamp_of(source.resolve())
    key = hashlib.sha256(ascii((VERSION, source.resolve(), reading)).encode()).hexdigest()[:32]
    if folder:
        entry = folder / f"{key}.pixels"
        with suppress(*UNUSABLE):
            if is_intact(entry, stamp):
                dataset, about = open_store(entry)
                entry.touch()
                return dataset, tuple(about["listed"])
        tidy(folder)
    # Another process may be decoding the same source: each writes its own file, and a rename publishes it.
    with tempfile.TemporaryDirectory(".part", dir=folder, ignore_cleanup_errors=True) as private:
        fresh = Path(private) / "pixels"
        with fresh.open("wb") as file:
            write_store(file, read(source, reading), reading, source, stamp)
        dataset, _ = open_store(fresh)
        if folder:
            with suppress(PermissionError):  # Windows cannot rename an open file
                fresh.replace(entry)
    return dataset, reading.class_names


def tidy(folder: Path) -> None:
    """Drops what a killed process left, and entries that are long unused or whose source is gone."""
    for path in list(folder.iterdir()):
        with suppress(*UNUSABLE):
            days = (time.time() - path.stat().st_mtime) / DAY
            if path.suffix == ".part" and days > 1:
                shutil.rmtree(path)
            elif path.suffix == ".pixels":
                with path.open("rb") as file:
                    stale = days > KEEP_DAYS or not Path(read_index(file)[0]["source"]).exists()
                if stale:
                    path.unlink()
