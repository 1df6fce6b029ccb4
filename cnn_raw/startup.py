"""Settings of the whole process, which must be made before TensorFlow starts."""

import contextlib
import ctypes
import functools
import gc
import importlib
import os
import platform
import sys
import tempfile
from collections.abc import Iterator

from cnn_raw.errors import UserError

MOST_CORES = 1024
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


@functools.cache
def cores() -> int:
    """How many cores this process may use, by its affinity and its container's quota; or $CNN_RAW_CORES."""
    if not (setting := os.environ.get("CNN_RAW_CORES")):
        import loky

        return loky.cpu_count()
    if not (setting.isdecimal() and 1 <= int(setting) <= MOST_CORES):
        raise UserError(f"CNN_RAW_CORES must be a whole number from 1 to {MOST_CORES}, not {setting!r}")
    return int(setting)


@functools.cache
def set_defaults() -> None:
    """Settings that TensorFlow reads as it starts. The user's own win."""
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    # Left alone, XLA uses half of an AVX-512 register, and its maximum drops a NaN.
    add_xla_flags("--xla_cpu_prefer_vector_width=512 --xla_cpu_enable_fast_min_max=false")


def keep_xla_as_written() -> None:
    """XLA's simplifier would rewrite divisions and drop NaNs."""
    set_defaults()
    add_xla_flags("--xla_disable_hlo_passes=algsimp")


def add_xla_flags(ours: str) -> None:
    """XLA reads its flags once, when it is first used. The user's own come last, and so count."""
    if ours not in (flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{ours} {flags}".strip()


def keep_freed_memory() -> None:
    """By default each large tensor goes back to the system when freed, and is faulted in again."""
    os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")  # TensorFlow's own pool
    if platform.libc_ver()[0] == "glibc":  # for NumPy, oneDNN, and a runtime that has already started
        for setting, name in ((M_MMAP_THRESHOLD, "MMAP"), (M_TRIM_THRESHOLD, "TRIM")):
            if f"MALLOC_{name}_THRESHOLD_" not in os.environ:
                ctypes.CDLL(None).mallopt(setting, 2**30)


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """Discards what native libraries print to standard error, unless TF_CPP_MIN_LOG_LEVEL=0 asks for it."""
    stderr = os.dup(2)
    with tempfile.TemporaryFile() as notices:
        os.dup2(stderr if os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "0" else notices.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)


def import_tensorflow() -> None:
    """Imports TensorFlow with oneDNN on, and holds back its start-up notices."""
    set_defaults()
    if "tensorflow" in sys.modules:
        return
    # TensorFlow would import Keras, for a second and 100 MB. Importing it later still works.
    hidden = {"keras"} - sys.modules.keys()
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    collecting = gc.isenabled()
    gc.disable()  # the import makes a million objects that live on, and each collection would scan them
    try:
        with held_back():  # no log level hides the oneDNN notice, or the CUDA error of a machine with no GPU
            importlib.import_module("tensorflow").config.list_physical_devices()
    finally:
        for name in hidden:
            del sys.modules[name]
        gc.freeze()
        if collecting:
            gc.enable()


def tune(fast: bool) -> bool:
    """Prepares the process for training, on the `fast` kernels or the plain ones.

    Returns False if it is too late to give the fast kernels a thread for each core.
    """
    keep_freed_memory()
    import_tensorflow()
    import tensorflow as tf

    threads = tf.config.threading
    try:  # TensorFlow would count the cores of a container's host. The user's own settings win
        threads.set_intra_op_parallelism_threads(threads.get_intra_op_parallelism_threads() or cores())
        if fast:  # a thread for each core of their team, and one that prepares the next batch
            threads.set_inter_op_parallelism_threads(
                threads.get_inter_op_parallelism_threads() or cores() + 1
            )
    except RuntimeError:
        return not fast
    return True
