"""A folder of IDX files, as MNIST, Fashion-MNIST, KMNIST and EMNIST come.

A file is two zero bytes, a type (8 for bytes), a rank, that many big-endian 32-bit sizes, and the values.
"""

import math
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from cnn_raw.data.limits import MAX_IMAGES, block_rows, require_at_most, require_images
from cnn_raw.data.readers.files import entries
from cnn_raw.data.readers.reading import Damaged, Part, Reading, decoding, open_bytes, read_exactly, some
from cnn_raw.errors import UserError

NAME = re.compile(r"(.*?)(train|t10k|test)[-_.](images|labels)[-_.]idx\d[-_.]ubyte(\.gz)?", re.IGNORECASE)


def idx_files(folder: Path) -> dict[tuple[str, str, str], Path]:
    """(the name's prefix, "train" or "test", "images" or "labels") -> the file."""
    matches = [NAME.fullmatch(entry.name) for entry in entries(folder) if entry.is_file()]
    return {
        (m[1], "train" if m[2].lower() == "train" else "test", m[3].lower()): folder / m[0]
        for m in matches
        if m
    }


def read_idx(folder: Path, reading: Reading) -> Iterator[Part]:
    files = idx_files(folder)
    prefix, *others = prefixes = sorted({key[0] for key in files})
    if others:
        raise UserError(f"{folder} holds several data sets ({some(prefixes)}); give each its own folder")
    turned = prefix.lower().startswith("emnist") and not reading.legacy  # it stores each image transposed
    reading.found.layout = "EMNIST's IDX files, turned upright" if turned else "IDX files"
    for split in sorted({key[1] for key in files}, reverse=True):
        for kind in ("images", "labels"):
            if (prefix, split, kind) not in files:
                raise UserError(f"{folder} has no IDX file of {split} {kind}; copy it there")
        for part in read_pair(files[prefix, split, "images"], files[prefix, split, "labels"], split):
            yield part._replace(images=part.images.swapaxes(1, 2)) if turned else part


def read_pair(images_path: Path, labels_path: Path, split: str) -> Iterator[Part]:
    with decoding(labels_path), open_bytes(labels_path) as file:
        (count,) = header(file, labels_path, ranks=(1,))
        require_at_most(count, MAX_IMAGES, f"labels in {labels_path}")
        labels = np.frombuffer(read_exactly(file, count), np.uint8)
        require_end(file, labels_path)
    with decoding(images_path), open_bytes(images_path) as file:
        count, *sides = header(file, images_path, ranks=(3, 4))
        shape = (*sides, 1)[:3]
        require_images(count, shape, images_path)
        if count != len(labels):
            raise Damaged(images_path, f"it has {count:,} images for {len(labels):,} labels")
        for start in range(0, count, step := block_rows(shape)):
            block = labels[start : start + step]
            pixels = np.frombuffer(read_exactly(file, len(block) * math.prod(shape)), np.uint8)
            yield Part(split, pixels.reshape(-1, *shape), block)
        require_end(file, images_path)


def header(file: IO[bytes], path: Path, ranks: tuple[int, ...]) -> tuple[int, ...]:
    magic = read_exactly(file, 4)
    if magic[:3] != b"\0\0\x08" or magic[3] not in ranks:
        raise Damaged(path, f"it is not an IDX file of bytes in {ranks[0]} dimensions")
    return struct.unpack(f">{magic[3]}I", read_exactly(file, 4 * magic[3]))


def require_end(file: IO[bytes], path: Path) -> None:
    if file.read(1):  # reaching the end is also what makes gzip verify its checksum
        raise Damaged(path, "it is longer than its header says")
