"""A whole function as one XLA computation: what a GPU runs, in place of hundreds of separate launches."""

import functools
import math
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tensorflow as tf

from cnn_raw import startup
from cnn_raw.text import notify


@functools.cache
def keeps_the_algebra(device: str) -> bool:
    """False, with a note, if XLA had read other flags before `startup.keep_xla_as_written`."""

    def two_nans(x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.math.log(x[1::2]) * tf.cast(x[1::2] > 0, x.dtype), tf.maximum(x, x[::-1])

    with tf.device(device):
        results = tf.function(two_nans, autograph=False, jit_compile=True)(tf.constant([math.nan, -1.0] * 16))
    if all(tf.reduce_all(tf.math.is_nan(result)) for result in results):
        return True
    notify(
        "XLA has started with flags that let it change a formula, so the plain kernels run. Use a new process"
    )
    return False


def accelerate(function: Callable, device: str) -> Callable:
    """Call the result inside a `tf.function`. If XLA cannot compile an operation, all runs as it stands."""

    def compiled_or_plain(specs: list[tf.TensorSpec]) -> Callable:
        whole = tf.function(function, autograph=False, jit_compile=True)
        traced = whole.get_concrete_function(*specs)  # an error of the user's is not XLA's
        try:
            with startup.held_back():
                name = f"/job:localhost/replica:0/task:0/device:{device[1:]}"
                whole.experimental_get_compiler_ir(*specs)(stage="hlo_serialized", device_name=name)
        except (ValueError, tf.errors.OpError) as error:
            refuse_once(cause(str(error)))
            return function
        return traced

    def call(*tensors: tf.Tensor) -> Any:
        with ThreadPoolExecutor(1) as eagerly:  # XLA cannot be asked from a thread that is tracing
            specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors]
            chosen = eagerly.submit(compiled_or_plain, specs).result()
        return chosen(*tensors)

    return call


def cause(message: str) -> str:
    """The operation that a long message of XLA's names, or else its first line."""
    named = re.search(r"No registered '(\w+)' OpKernel", message)
    return f"the operation {named[1]}" if named else f"this ({message.strip().splitlines()[0][:200]})"


@functools.cache
def refuse_once(what: str) -> None:
    notify(f"XLA cannot compile {what}, so the function that holds it runs on the plain kernels")
