"""One array in NumPy's .npy format, read a block of rows at a time and never unpickled."""

import math
import tokenize
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from cnn_raw.data.limits import MAX_UNPACKED_BYTES, MAX_WHOLE_BYTES, block_rows, require_at_most
from cnn_raw.data.reading import decoding, read_exactly
from cnn_raw.errors import UserError

ERRORS = (ValueError, TypeError, SyntaxError, RuntimeError, OverflowError, tokenize.TokenError)


class StoredArray:
    def __init__(self, path: Path, name: str, opener: Callable[[], IO[bytes]]) -> None:
        self.path, self.opener = path, opener
        self.title = f"{name} in {path}"
        with self.values():
            if self.dtype.kind not in "biufUS":
                raise UserError(
                    f"{self.title} holds {self.dtype} values, which are not read; "
                    f"save numbers, or text made with astype(str)"
                )
            if not self.shape or min(*self.shape, self.dtype.itemsize) < 1:
                raise UserError(f"{self.title} has the shape {list(self.shape)}; give one row an image")
        self.bytes = math.prod(self.shape) * self.dtype.itemsize
        require_at_most(self.bytes, MAX_UNPACKED_BYTES, f"bytes of {self.title}")

    @contextmanager
    def values(self) -> Iterator[IO[bytes]]:
        """The file, just past its header."""
        with decoding(self.path, *ERRORS), self.opener() as file:
            form = np.lib.format
            read = form.read_array_header_1_0 if form.read_magic(file)[0] == 1 else form.read_array_header_2_0
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of a header written by Python 2
                self.shape, self.fortran, self.dtype = read(file)
            yield file

    def whole(self) -> np.ndarray:
        require_at_most(
            self.bytes, MAX_WHOLE_BYTES, f"bytes of {self.title}", "save it in C order, or in part"
        )
        with self.values() as file:
            flat = np.frombuffer(read_exactly(file, self.bytes), self.dtype)
            return flat.reshape(self.shape, order="F" if self.fortran else "C")

    def blocks(self) -> Iterator[np.ndarray]:
        count, *row = self.shape
        step = block_rows(row)
        if self.fortran:  # no row is in one piece
            yield from np.split(self.whole(), range(step, count, step))
            return
        with self.values() as file:
            for start in range(0, count, step):
                content = read_exactly(file, min(step, count - start) * (self.bytes // count))
                yield np.frombuffer(content, self.dtype).reshape(-1, *row)
