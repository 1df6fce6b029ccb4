"""A network and data small enough to train in a fraction of a second."""

import itertools
import json
import signal

import numpy as np
import pytest

from cnn_raw import Recipe, fit, nn
from cnn_raw.data import Dataset, Split
from cnn_raw.engine.build import named_variables
from cnn_raw.engine.loop import Trainer
from cnn_raw.experiment.journal import Stopped


def net(classes):
    return nn.Sequential(
        nn.Conv2D(4),
        nn.BatchNorm(),
        nn.ReLU(),
        nn.MaxPool(),
        nn.Dropout(0.2),
        nn.GlobalAvgPool(),
        nn.Dense(classes),
    )


def linear(classes):
    return nn.Sequential(nn.Flatten(), nn.Dense(classes))


RECIPE = Recipe(net, val_fraction=0.25, batch_size=16, epochs=3, learning_rate=0.02, layer_stats=False)
LINEAR = RECIPE.replace(model=linear)


def images(count, classes=3, seed=0):
    """The class shows in the brightness."""
    labels = np.arange(count) % classes
    noise = np.random.default_rng(seed).integers(0, 100, (count, 8, 8, 1))
    return Split((noise + labels[:, None, None, None] * (150 // classes)).astype(np.uint8), labels)


def dataset(count=72, classes=3):
    """With RECIPE, an epoch has three full batches and one of six."""
    return Dataset("tiny", images(count, classes), None, images(30, classes, 1), tuple("abcde"[:classes]))


def write_npz(path):
    data = dataset()
    np.savez(
        path,
        x_train=data.train.images,
        y_train=data.train.labels,
        x_test=data.test.images,
        y_test=data.test.labels,
    )
    return str(path)


def train(recipe, out, **options):
    return fit(
        recipe, out, **{"dataset": dataset(), "kernels": "plain", "device": "cpu", "quiet": True} | options
    )


def rows(folder):
    """metrics.jsonl without its times."""
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [{k: v for k, v in json.loads(line).items() if "second" not in k} for line in lines]


def outcome(run):
    """All that a resumed run must share with an unbroken one."""
    return {**run.result, "total_seconds": None}, rows(run.path), run.layer_history


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def saved_steps(folder):
    return sorted(int(path.name[5:]) for path in (folder / "checkpoints").iterdir())


def watch_steps(monkeypatch, after):
    """Calls after(trainer, batch) when each step has been taken."""
    step = Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *given: (step(*given), after(*given))[0])


def stop_at(step, number, recipe, out, monkeypatch, **options):
    steps = itertools.count(1)
    with monkeypatch.context() as patch, pytest.raises(Stopped, match=f"after step {step}.*--resume") as stop:
        watch_steps(patch, lambda *_: next(steps) == step and signal.raise_signal(number))
        train(recipe, out, **options)
    assert stop.value.signal == number


def values(model):
    return {name: v.numpy() for name, v in named_variables(model).items()}
