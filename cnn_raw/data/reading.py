"""What a reader is asked for, and what it gives."""

import errno
import gzip
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple, cast

import numpy as np

from cnn_raw.errors import UserError

STREAM_ERRORS = (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError)


class Part(NamedTuple):
    split: str  # "train", "val" or "test"
    images: np.ndarray  # uint8 [n, H, W, C]
    labels: np.ndarray  # [n] class names, as text or whole numbers; empty where there are none


@dataclass
class Reading:
    """One pass over a source. None leaves a choice to the data."""

    size: tuple[int, int] | None = None  # height and width
    channels: int | None = None
    skip_bad: bool = False
    labelled: bool = True  # False for images to predict
    keep_proportions: bool = False
    # Filled in by the reader
    class_names: tuple[str, ...] = ()  # where the format lists its classes, in their order
    notes: list[str] = field(default_factory=list)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


class Damaged(UserError):
    """A file is cut short, garbled, or not what its name says."""

    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(f"{path} is damaged or of another format ({cause}); copy or save it again")


@contextmanager
def decoding(path: Path, *errors: type[Exception]) -> Iterator[None]:
    """Turns a decompressor's complaints, and any of `errors`, into one message that names the file."""
    expected: tuple[type[Exception], ...] = (OSError, *STREAM_ERRORS, *errors)
    try:
        yield
    except UserError:
        raise
    except expected as error:
        # A garbled offset makes a seek fail with EINVAL. Other numbers are the disk's fault, not the file's.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        raise Damaged(
            path, str(error).partition("\n")[0][:200].rstrip(":") or type(error).__name__
        ) from error


def open_bytes(path: Path) -> IO[bytes]:
    """Opens a file, through gzip if it is compressed. Browsers unpack a download and leave its name."""
    with path.open("rb") as file:
        compressed = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if compressed else path.open("rb")


def read_exactly(file: IO[bytes], count: int) -> bytes:
    content = file.read(count)
    if len(content) < count:
        raise EOFError("it ends too soon")
    return content


def some(names: list[str], most: int = 5) -> str:
    """The first few names, for a message."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + rest
