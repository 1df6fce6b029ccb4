"""Decodes a source once, and again when any of its files changes.

An entry is an uncompressed zip file, so each member has a checksum and the pixels can be read in place.
"""

import hashlib
import json
import os
import shutil
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cnn_raw.data.dataset import SPLITS, PixelFile, Split, hash_images
from cnn_raw.data.limits import MAX_CLASSES, MAX_IMAGES, require_at_most
from cnn_raw.data.readers.reading import STREAM_ERRORS, Findings, Part, Reading
from cnn_raw.errors import UserError

VERSION = 3  # raise it when a reader starts to give other pixels for the same file
DAY = 24 * 3600
KEEP_DAYS = 30
# File times can be as coarse as two seconds, so a file this young may change again without a sign.
SETTLE_SECONDS = 2.0
UNUSABLE = (OSError, ValueError, KeyError, RuntimeError, *STREAM_ERRORS)
ROW = np.dtype([("split", "u1"), ("label", "<i4"), ("hash", "<u8")])


class Decoded(NamedTuple):
    images: Split  # all of them, in the order read
    splits: np.ndarray  # each one's place in SPLITS
    class_names: tuple[str, ...]  # in the order met
    found: Findings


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


def scratch() -> tempfile.TemporaryDirectory[str]:
    """A private folder, which `tidy` removes if its process is killed."""
    return tempfile.TemporaryDirectory(".part", dir=scratch_folder(), ignore_cleanup_errors=True)


def stamp_of(files: Iterable[str]) -> str:
    """A hash of every file's name, size and times, or "" while a file is too young to trust."""
    digest, newest = hashlib.sha256(), 0.0
    for name in files:
        digest.update(os.fsencode(name))
        with suppress(OSError):  # a broken link is the reader's to report
            status = os.stat(name)  # noqa: PTH116 (a Path for each of a million files is slow)
            digest.update(repr((status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
            newest = max(newest, status.st_ctime)
    return digest.hexdigest() if abs(time.time() - newest) >= SETTLE_SECONDS else ""


def decoded(
    source: Path, files: Iterable[str], reading: Reading, read: Callable[[], Iterable[Part]]
) -> Decoded:
    """What `read` gives, or gave while `files` were as they are."""
    folder, stamp = scratch_folder(), stamp_of(files)
    key = hashlib.sha256(ascii((VERSION, source.resolve(), reading)).encode()).hexdigest()[:32]
    if folder:
        entry = folder / f"{key}.pixels"
        with suppress(*UNUSABLE):
            if stamp and about(entry)["stamp"] == stamp:
                kept = open_entry(entry, verify=True)
                entry.touch()
                return kept
        tidy(folder)
    # Another process may be decoding the same source: each writes its own file, and a rename publishes it.
    with scratch() as private:
        path = Path(private, "entry")
        write_entry(path, read(), reading.found, source, stamp)
        if folder:
            with suppress(PermissionError):  # Windows keeps an entry that another process has open
                path = path.replace(entry)
        return open_entry(path, verify=False)


def write_entry(path: Path, parts: Iterable[Part], found: Findings, source: Path, stamp: str) -> None:
    numbers: dict[str, int] = {}
    rows, shape, count = [], None, 0
    with path.open("wb") as file, zipfile.ZipFile(file, "w") as entry:
        with entry.open("pixels", "w", force_zip64=True) as pixels:
            start = file.tell()
            for split, images, names in (part for part in parts if len(part.images)):
                shape, count = shape or images.shape[1:], count + len(images)
                if images.shape[1:] != shape:
                    raise UserError(
                        f"{source} has images of {list(shape)} and {split} images of "
                        f"{list(images.shape[1:])}; save them all in one shape"
                    )
                rows.append(block := np.empty(len(images), ROW))
                block["split"], block["hash"] = SPLITS.index(split), hash_images(images)
                block["label"] = [numbers.setdefault(str(name), len(numbers)) for name in names.tolist()]
                require_at_most(count, MAX_IMAGES, f"images in {source}")
                require_at_most(
                    len(numbers), MAX_CLASSES, f"classes in {source}", "check that the labels are classes"
                )
                pixels.write(np.ascontiguousarray(images).data)
        if not count:
            raise UserError(f"{source} holds no images; give data with at least one")
        entry.writestr("rows", np.concatenate(rows).tobytes())
        facts = {"source": str(source.resolve()), "stamp": stamp, "start": start, "shape": shape}
        entry.writestr("about.json", json.dumps(facts | {"classes": list(numbers), "found": vars(found)}))


def about(path: Path) -> dict:
    with zipfile.ZipFile(path) as entry:
        return json.loads(entry.read("about.json"))


def open_entry(path: Path, verify: bool) -> Decoded:
    file = path.open("rb", buffering=0)
    try:
        with zipfile.ZipFile(file) as entry, entry.open("pixels") as content:
            while verify and content.read(2**17):  # at its end, zipfile checks the checksum
                pass
            facts, rows = json.loads(entry.read("about.json")), np.frombuffer(entry.read("rows"), ROW)
    except BaseException:
        file.close()
        raise
    pixels = PixelFile(file, facts["start"], (len(rows), *facts["shape"]), rows["hash"].copy())
    return Decoded(
        Split(pixels, rows["label"]), rows["split"], tuple(facts["classes"]), Findings(**facts["found"])
    )


def tidy(folder: Path) -> None:
    """Drops what a killed process left, and entries that are long unused or whose source is gone."""
    for path in list(folder.iterdir()):
        with suppress(*UNUSABLE):
            days = (time.time() - path.stat().st_mtime) / DAY
            if path.suffix == ".part" and days > 1:
                shutil.rmtree(path)
            elif path.suffix == ".pixels" and (days > KEEP_DAYS or not Path(about(path)["source"]).exists()):
                path.unlink()
