"""What the sections share: the peers, scratch data, alternating rounds and the rows of the result."""

import contextlib
import functools
import importlib.util
import itertools
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from networks import CLASSES, NETWORKS, TUTORIALS
from processes import HERE, PEERS, Worker

TRAIN = ("-m", "cnn_raw.train")
HOPELESS = 0.75  # a Keras setting below this share of the best one in the first round runs no more


class Row(NamedTuple):
    """`figure` meets the target if it lies within `least` and `most`. `samples` holds every measurement."""

    what: str
    ours: str
    other: str
    figure: float
    form: str  # how the figure and its target are written
    samples: dict
    least: float | None = None
    most: float | None = None

    @property
    def met(self) -> bool | None:
        if self.least is None:
            return None if self.most is None else self.figure <= self.most
        return self.figure >= self.least


def speed_row(what: str, samples: dict, ours: str, others, least: float | None, unit="images/s") -> Row:
    """The median speed of `ours` over that of the best of `others`."""
    medians = {name: statistics.median(samples[name]) for name in (ours, *others) if name in samples}
    best = max(medians.keys() - {ours}, key=medians.get)
    texts = f"{medians[ours]:,.0f} {unit}", f"{medians[best]:,.0f} ({best})"
    kept = {name: samples[name] for name in medians}
    return Row(what, *texts, medians[ours] / medians[best], "{:.2f}x", kept, least)


class Bench(contextlib.ExitStack):
    def __init__(self, flags, scratch: Path) -> None:
        super().__init__()
        self.flags, self.scratch, self.counter = flags, scratch, itertools.count()
        self.peers = [name for name in PEERS if name != "PyTorch" or importlib.util.find_spec("torch")]
        self.peer = functools.cache(lambda name: self.enter_context(Worker(*PEERS[name])))

    def path(self, suffix: str = "") -> Path:
        return self.scratch / f"{next(self.counter)}{suffix}"

    def networks(self, possible, default=None) -> list[str]:
        return [name for name in self.flags.networks or default or possible if name in possible]

    def asking(self, *request) -> dict[str, Callable[[], float]]:
        return {name: functools.partial(self.peer(name).ask, *request) for name in self.peers}

    def batches(self, name: str) -> int:
        return max(1, round(NETWORKS[name].batches * self.flags.length))

    def recipe_on_noise(self, name: str, batches: int, test: int = 0) -> dict:
        """Flags of `train` for a network on random images, which take as long as real ones."""
        network, rng, arrays = NETWORKS[name], np.random.default_rng(0), {}
        for split, count in (("train", batches * network.batch_size), ("test", test)):
            if count:
                arrays[f"x_{split}"] = rng.integers(256, size=(count, *network.shape), dtype=np.uint8)
                arrays[f"y_{split}"] = np.arange(count) % CLASSES
        np.savez(data := self.path(".npz"), **arrays)
        recipe = name if name in TUTORIALS else f"{HERE / 'our_twins.py'}:{name}"
        return {"recipe": recipe, "data": str(data), "val_fraction": 0, "patience": 0}

    def alternate(self, contestants: dict[str, Callable[[], float]]) -> dict[str, list[float]]:
        """Measures each in turn, round after round, so that a slow minute of the machine hits them all."""
        samples = {name: [] for name in contestants}
        names = list(contestants)
        for _ in range(self.flags.rounds):
            for name in names:
                samples[name].append(contestants[name]())
                print(f"    {name}: {samples[name][-1]:,.2f}", file=sys.stderr)
            keras = {name: samples[name][0] for name in names if "Keras" in name}
            hopeless = [name for name, speed in keras.items() if speed < HOPELESS * max(keras.values())]
            names = [name for name in reversed(names) if name not in hopeless]
        return samples


def command(**flags) -> list[str]:
    return [*TRAIN, *(f"--{name}={value}" for name, value in flags.items())]
