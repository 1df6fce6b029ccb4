"""Holds back what native libraries print, which no Python setting reaches."""

import contextlib
import os
import tempfile
from collections.abc import Iterator


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """Discards standard error for a while, unless TF_CPP_MIN_LOG_LEVEL=0 asks for everything."""
    stderr = os.dup(2)
    with tempfile.TemporaryFile() as notices:
        os.dup2(stderr if os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "0" else notices.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
