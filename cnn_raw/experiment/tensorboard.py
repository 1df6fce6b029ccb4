"""A run's tables as TensorBoard events."""

import json
import time
from pathlib import Path

import tensorflow as tf

from cnn_raw.records.progress import Progress


class EventFile:
    """Each process writes the events afresh from the checkpoint's tables, so a resume repeats none."""

    def __init__(self, path: Path) -> None:
        self.path, self.epochs = path, 0

    def write(self, progress: Progress) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        if len(progress.history) == self.epochs:
            return
        rows = progress.history[self.epochs :] + [json.loads(line) for line in progress.layers.splitlines()]
        self.path.mkdir(exist_ok=True)
        with (self.path / "events.out.tfevents.run").open("ab" if self.epochs else "wb") as file:
            for row in rows:
                if self.epochs < row["epoch"] <= len(progress.history):
                    RecordWriter(file).write(event(row).SerializeToString())
        self.epochs = len(progress.history)


def event(row: dict) -> tf.compat.v1.Event:
    """A layer's row is filed under "activation_norm/3 Conv2D" and the like."""
    record = tf.compat.v1.Event(step=row["epoch"], wall_time=time.time())
    for name, value in row.items():
        if name not in ("epoch", "layer") and value is not None:
            record.summary.value.add(
                tag=f"{name}/{row['layer']}" if "layer" in row else name, simple_value=value
            )
    return record
