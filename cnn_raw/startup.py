"""Settings of the whole process, which must be made before TensorFlow starts."""

import ctypes
import functools
import importlib
import mmap
import os
import platform
import sys
import tempfile

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8  # from glibc's malloc.h
HEAP = 2**30  # bytes of address space, which cost no memory until they are used


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@functools.cache
def keep_freed_memory() -> None:
    """Makes glibc serve tensors from one heap of huge pages, unless the user has tuned it.

    By default each large tensor goes back to the system when freed, and is faulted in again 4 KB at a time.
    """
    if platform.libc_ver()[0] != "glibc" or any(name.startswith("MALLOC_") for name in os.environ):
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_ARENA_MAX, 1)
    libc.mallopt(M_MMAP_THRESHOLD, HEAP + mmap.PAGESIZE)
    libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    libc.malloc.restype = ctypes.c_void_p
    if block := libc.malloc(HEAP):
        libc.madvise(ctypes.c_void_p(block - block % mmap.PAGESIZE), HEAP, mmap.MADV_HUGEPAGE)
        libc.malloc(HEAP // 16)  # never used: it pins the end of the heap, which a trim would cut off
        libc.free(ctypes.c_void_p(block))


def import_tensorflow() -> None:
    """Imports TensorFlow with oneDNN on, and holds back its start-up notices. The user's settings win."""
    if "tensorflow" in sys.modules:
        return
    keep_freed_memory()
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    if "prefer_vector_width" not in (flags := os.environ.get("XLA_FLAGS", "")):  # else half of AVX-512 idles
        os.environ["XLA_FLAGS"] = f"{flags} --xla_cpu_prefer_vector_width=512".strip()
    verbose = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2") == "0"
    # No log level hides the oneDNN notice, or the false CUDA error of a machine with no GPU.
    stderr = os.dup(2)
    with tempfile.TemporaryFile() as notices:
        os.dup2(stderr if verbose else notices.fileno(), 2)
        try:
            importlib.import_module("tensorflow").config.list_physical_devices()
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)


def tune(fast: bool) -> bool:
    """Prepares the process for training. Returns False if it is too late for the fast kernels' threads."""
    keep_freed_memory()
    import_tensorflow()
    import tensorflow as tf

    if fast:
        try:  # chunks of the batch run side by side, each on one core
            tf.config.threading.set_intra_op_parallelism_threads(1)
            tf.config.threading.set_inter_op_parallelism_threads(cores())
        except RuntimeError:
            return False
    return True
