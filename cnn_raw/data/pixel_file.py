"""Images that stay on disk."""

import hashlib
import math
import mmap
import threading
import weakref
from typing import BinaryIO

import numpy as np

# Each page that a map has touched counts as resident memory, so a larger file is read image by image.
MAX_MAPPED_BYTES = 2**28


def hash_images(images: np.ndarray) -> np.ndarray:
    """64 bits of each image's SHA-256: uint64 [N]."""
    digests = (hashlib.sha256(image.data).digest()[:8] for image in np.ascontiguousarray(images))
    return np.frombuffer(b"".join(digests), "<u8")


class PixelFile:
    """A file that starts with raw uint8 [N, H, W, C], with as much of an array's interface as `Split` needs.

    It owns the open file, so the images outlive the file's name.
    """

    dtype = np.dtype(np.uint8)

    def __init__(self, file: BinaryIO, shape: tuple[int, ...], hashes: np.ndarray) -> None:
        self.file, self.shape, self.hashes = file, shape, hashes
        weakref.finalize(self, file.close)
        self.lock = threading.Lock()
        self.mapped = None
        if math.prod(shape) <= MAX_MAPPED_BYTES:
            self.mapped = np.ndarray(shape, np.uint8, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

    def take(self, rows: np.ndarray, axis: int = 0) -> np.ndarray:
        if self.mapped is not None:
            return self.mapped.take(rows, axis)
        size = math.prod(self.shape[1:])
        images = np.empty((np.size(rows), size), np.uint8)
        with self.lock:
            for image, row in zip(images, np.ravel(rows).tolist(), strict=True):
                self.file.seek(row * size)
                if self.file.readinto(image) != size:  # type: ignore[attr-defined]
                    raise OSError(f"{self.file.name} was cut short while in use")
        return images.reshape(np.shape(rows) + self.shape[1:])
