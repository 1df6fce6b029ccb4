import pytest

from cnn_raw import kernels


@pytest.fixture(autouse=True)
def fresh_notes():
    """A note is printed once in a process, and each test wants to see its own."""
    kernels.note.cache_clear()
