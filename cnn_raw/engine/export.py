"""Exports a run, and keeps the result only if it gives the run's own probabilities."""

import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

from cnn_raw import startup
from cnn_raw.engine.export_formats import Served, writer
from cnn_raw.engine.run import Run
from cnn_raw.errors import UserError

TOLERANCE = 1e-4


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
    scores = logits(images)
    expected = tf.nn.softmax(scores).numpy()
    allowed = TOLERANCE * max(1, np.abs(scores).max() / 10)  # noise can give huge logits, and so rounding
    with tempfile.TemporaryDirectory() as scratch:  # TensorFlow cannot load from a path with [ or * in it
        draft = Path(scratch, "model")
        try:
            with startup.held_back():
                loaded = write(Served(predict, run.class_names), draft)
                difference = float(np.max([np.abs(loaded(images[:n]) - expected[:n]).max() for n in (1, 3)]))
        except OSError:
            raise
        except Exception as error:  # converters and runtimes share no kind of error
            raise UserError(
                f"this network cannot be exported as {kind}: {cause(error)}. "
                "Write that operation another way, or choose another --format"
            ) from error
        if not difference <= allowed:
            raise UserError(
                f"as {kind}, the probabilities differ from the run's by {difference:.1e}, so nothing was "
                "written. Run `check` on the recipe, or choose another --format"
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
