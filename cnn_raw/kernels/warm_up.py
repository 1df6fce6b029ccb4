"""Work done once, ahead of the first step. It changes no result."""

import ctypes
import functools
import hashlib
import mmap
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from cnn_raw.startup import cores

POOL = 2**30  # bytes of address space, which cost no memory until they are used
COMPILERS = ThreadPoolExecutor(cores())  # starts its threads when first used
Traced: TypeAlias = tf.types.experimental.ConcreteFunction
COMPILED: dict[bytes, Traced] = {}


def compile_once(function: Traced) -> Traced:
    """An earlier function with the very same graph, if there is one. XLA never frees what it compiles."""
    key = hashlib.sha256(function.graph.as_graph_def().SerializeToString(deterministic=True)).digest()
    if key not in COMPILED:
        COMPILED[key] = function
        compile_ahead(function)
    return COMPILED[key]


def compile_ahead(function: Traced) -> None:
    """XLA compiles at the first call. An early call, on zeros, uses the other cores while tracing goes on."""

    def on_zeros() -> object:
        return function(*(tf.raw_ops.Empty(shape=x.shape, dtype=x.dtype, init=True) for x in function.inputs))

    # From inside a graph, as in the step: an eager call would be cached under another key.
    COMPILERS.submit(lambda: tf.function(on_zeros, autograph=False).get_concrete_function()())


@functools.cache
def reserve_huge_pages() -> None:
    """Grows TensorFlow's pool by one block of huge pages, which spare the transforms many TLB misses."""
    if sys.platform == "linux":
        with tf.init_scope(), tf.device("/CPU:0"):
            block = tf.raw_ops.Empty(shape=[POOL // 4], dtype=tf.float32)
        start = np.frombuffer(block, np.uint8).ctypes.data
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start - start % mmap.PAGESIZE), POOL, mmap.MADV_HUGEPAGE)
