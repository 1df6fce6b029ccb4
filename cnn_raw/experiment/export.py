"""Exports a run, and keeps the result only if it gives the run's own probabilities."""

import importlib.util
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from cnn_raw import startup
from cnn_raw.engine.devices import HOST
from cnn_raw.errors import UserError
from cnn_raw.experiment.run import Run

TOLERANCE = 1e-4
TINY = 1e-30  # a probability that any runtime may round to zero
Predict = Callable[[np.ndarray], np.ndarray]


class Served(NamedTuple):
    predict: tf.types.experimental.PolymorphicFunction  # images -> {"probabilities": ...}
    class_names: Sequence[str]


def export_run(run: Run, kind: str, output: str | Path) -> float:
    """Writes a new saved_model, tflite or onnx. Returns its largest error in a probability, on noise."""
    output, write = Path(output).expanduser(), writer(kind)
    if os.path.lexists(output):
        raise UserError(f"{output} exists. Remove it, or give another --output")

    def logits(images: tf.Tensor) -> tf.Tensor:
        return run.model(run.normalizer(images), training=False, seed=None)

    @tf.function(input_signature=[tf.TensorSpec([None, *run.input_shape], tf.uint8)], autograph=False)
    def predict(images: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"probabilities": tf.nn.softmax(logits(images))}

    predict.get_concrete_function()  # an error in a user's layer shows their line, not a converter's
    images = np.random.default_rng(0).integers(256, size=(3, *run.input_shape), dtype=np.uint8)
    with tf.device(HOST):  # a GPU rounds too coarsely to judge by
        scores = logits(images)
    batch_sizes = 1, len(images)
    expected = np.concatenate([tf.nn.softmax(scores[:n]) for n in batch_sizes])
    allowed = TOLERANCE * max(1, np.abs(scores).max() / 10)  # noise can give huge logits, and so rounding
    with tempfile.TemporaryDirectory() as scratch:  # TensorFlow cannot load from a path with [ or * in it
        draft = Path(scratch, "model")
        try:
            with startup.held_back():
                loaded = write(Served(predict, run.class_names), draft)
                found = np.concatenate([loaded(images[:n]) for n in batch_sizes])
        except OSError:
            raise
        except Exception as error:  # converters and runtimes share no kind of error
            raise UserError(
                f"this network cannot be exported as {kind}: {cause(error)}. "
                "Write that operation another way, or choose another --format"
            ) from error
        difference = float(np.abs(found - expected).max())
        # Where one class takes nearly all, only the others' logarithms show a fault.
        in_logarithms = np.abs(np.log(found.clip(TINY) / expected.clip(TINY))).max()
        if not (difference <= allowed and in_logarithms <= 10 * allowed):
            raise UserError(
                f"as {kind}, the probabilities differ from the run's by {difference:.1e}, and their "
                f"logarithms by {in_logarithms:.1e}, so nothing was written. Run `check` on the recipe, or "
                "choose another --format"
            )
        place(draft, output)
    return difference


def cause(error: Exception) -> str:
    """The line of a converter's long message that names the operation."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    return next((line for line in lines if "error: " in line), lines[0]).split("error: ")[-1][:300]


def place(draft: Path, output: Path) -> None:
    """Moves a file or folder so that `output` is whole or absent."""
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export", dir=output.parent) as beside:
        Path(shutil.move(draft, beside)).rename(output)


# Each format writes a `Served` to a path, and says how its own runtime runs it.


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
