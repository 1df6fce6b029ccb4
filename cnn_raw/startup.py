"""Settings of the whole process, which must be made before TensorFlow starts."""

import ctypes
import importlib
import os
import platform
import sys
import tempfile

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def import_tensorflow() -> None:
    """Imports TensorFlow with oneDNN on, and holds back its start-up notices. The user's settings win."""
    if "tensorflow" in sys.modules:
        return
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
    import_tensorflow()
    import tensorflow as tf

    if platform.libc_ver()[0] == "glibc":
        # By default each large tensor goes back to the system when freed, and is faulted in again.
        mallopt = ctypes.CDLL(None).mallopt
        for setting, name in ((M_MMAP_THRESHOLD, "MMAP"), (M_TRIM_THRESHOLD, "TRIM")):
            if f"MALLOC_{name}_THRESHOLD_" not in os.environ:
                mallopt(setting, 2**30)
    if fast:
        try:  # chunks of the batch run side by side, each on one core
            tf.config.threading.set_intra_op_parallelism_threads(1)
            tf.config.threading.set_inter_op_parallelism_threads(cores())
        except RuntimeError:
            return False
    return True
