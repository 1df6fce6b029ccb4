"""Variables as the files of a `tf.train.Checkpoint`, and back.

TensorFlow reads a path as a glob and syncs nothing to disk. So it is given its file system in memory,
and records/ moves the bytes.
"""

import contextlib
import hashlib
import io
import json
import uuid
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import tensorflow as tf

from cnn_raw.errors import UserError

SUFFIXES = (".index", ".data-00000-of-00001")
LOCAL = tf.train.CheckpointOptions(experimental_io_device="/CPU:0")


@contextlib.contextmanager
def scratch() -> Iterator[str]:
    folder = f"ram://{uuid.uuid4().hex}"
    tf.io.gfile.makedirs(folder)
    try:
        yield f"{folder}/checkpoint"
    finally:
        tf.io.gfile.rmtree(folder)


def layout(variables: Mapping[str, tf.Variable]) -> dict[str, list]:
    return {name: [v.dtype.name, v.shape.as_list()] for name, v in variables.items()}


def save(name: str, variables: Mapping[str, tf.Variable]) -> dict[str, bytes]:
    """The files NAME.index and NAME.data-*, and NAME.json, which lists the variables."""
    files = {f"{name}.json": json.dumps(layout(variables)).encode()}
    with scratch() as prefix:
        tf.train.Checkpoint(variables=dict(variables)).write(prefix, LOCAL)
        return files | {name + suffix: tf.io.read_file(prefix + suffix).numpy() for suffix in SUFFIXES}


def names(name: str, files: Mapping[str, bytes]) -> list[str]:
    return list(json.loads(files[f"{name}.json"]))


def restore(
    name: str, files: Mapping[str, bytes], variables: Mapping[str, tf.Variable], *, by_order: bool = False
) -> None:
    """Sets every variable, or names the first that does not match.

    With `by_order`, the names may differ where all the shapes are the same, in the same order.
    """
    saved, wanted = json.loads(files[f"{name}.json"]), layout(variables)
    if by_order and saved.keys() != wanted.keys() and list(saved.values()) == list(wanted.values()):
        variables, wanted = dict(zip(saved, variables.values(), strict=True)), saved
    for key in {**wanted, **saved}:
        if saved.get(key) != wanted.get(key):
            there, here = (
                f"shape {side[key][1]}" if key in side else "no such variable" for side in (saved, wanted)
            )
            raise UserError(
                f"the checkpoint does not fit at {key}: it has {there}, and the recipe has {here}. "
                "Use the code that the run was trained with, or start a new run with --init_from"
            )
    with scratch() as prefix:
        for suffix in SUFFIXES:
            tf.io.write_file(prefix + suffix, files[name + suffix])
        tf.train.Checkpoint(variables=dict(variables)).read(prefix, LOCAL).assert_consumed()


def read(name: str, files: Mapping[str, bytes]) -> dict[str, tf.Variable]:
    """The saved variables, with no need for the model that they came from."""
    saved = json.loads(files[f"{name}.json"])
    variables = {key: tf.Variable(tf.zeros(shape, dtype)) for key, (dtype, shape) in saved.items()}
    restore(name, files, variables)
    return variables


def array_file(array: np.ndarray) -> bytes:
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def read_array(content: bytes | None) -> np.ndarray | None:
    return None if content is None else np.load(io.BytesIO(content))


def sha256(variables: Iterable[tf.Variable]) -> str:
    digest = hashlib.sha256()
    for variable in variables:
        digest.update(variable.numpy().tobytes())
    return digest.hexdigest()
