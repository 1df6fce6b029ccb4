"""The three formats of `export`. Each writes a `Served` to a path, and says how its own runtime runs it."""

import importlib.util
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from cnn_raw.errors import UserError

Predict = Callable[[np.ndarray], np.ndarray]


class Served(NamedTuple):
    predict: tf.types.experimental.PolymorphicFunction  # images -> {"probabilities": ...}
    class_names: Sequence[str]


def write_saved_model(served: Served, path: Path) -> Predict:
    names = [name.encode(errors="backslashreplace") for name in served.class_names]
    signatures = {
        "serving_default": served.predict,
        "show_classes": tf.function(lambda: {"class_names": tf.constant(names)}, [], autograph=False),
    }
    root = tf.Module()
    root.weights = served.predict.get_concrete_function().variables
    tf.saved_model.save(root, str(path), signatures)
    loaded = tf.saved_model.load(str(path))
    return lambda images: loaded.signatures["serving_default"](images=images)["probabilities"].numpy()


def write_tflite(served: Served, path: Path) -> Predict:
    from ai_edge_litert.interpreter import Interpreter

    write_saved_model(served, source := path.with_name("source"))
    # Signatures are stored by name, and a runtime that is not told which to run takes the first.
    path.write_bytes(tf.lite.TFLiteConverter.from_saved_model(str(source)).convert())
    runner = Interpreter(model_content=path.read_bytes()).get_signature_runner("serving_default")
    return lambda images: runner(images=images)["probabilities"]


def write_onnx(served: Served, path: Path) -> Predict:
    import onnxruntime
    import tf2onnx

    model, _ = tf2onnx.convert.from_function(served.predict, served.predict.input_signature, opset=17)
    model.metadata_props.add(key="class_names", value=json.dumps(list(served.class_names)))
    path.write_bytes(model.SerializeToString())
    session = onnxruntime.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])
    return lambda images: session.run(["probabilities"], {"images": images})[0]


WRITERS = {
    "saved_model": (write_saved_model, []),
    "tflite": (write_tflite, ["ai_edge_litert"]),
    "onnx": (write_onnx, ["tf2onnx", "onnxruntime"]),
}


def writer(kind: str) -> Callable[[Served, Path], Predict]:
    if kind not in WRITERS:
        raise UserError(f"there is no format {kind!r}. Choose {', '.join(WRITERS)}")
    write, packages = WRITERS[kind]
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        raise UserError(f"the format {kind} needs {' and '.join(missing)}: pip install 'cnn_raw[{kind}]'")
    return write
