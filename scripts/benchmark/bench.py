"""What the sections share: the peers, scratch data, alternating rounds and the rows of the result."""

import contextlib
import functools
import itertools
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from networks import CLASSES, NETWORKS, TUTORIALS
from processes import FLOAT32, HERE, KERAS, PEERS, Worker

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


def fastest(samples: dict, names) -> tuple[float, str]:
    """The best median speed among those of `names` that were measured, and whose it is."""
    return max((statistics.median(samples[name]), name) for name in names if name in samples)


def speed_row(what: str, samples: dict, ours: str, others, least: float | None, unit="images/s") -> Row:
    """The median speed of `ours` over that of the best of `others`."""
    own, (theirs, best) = statistics.median(samples[ours]), fastest(samples, others)
    kept = {name: samples[name] for name in (ours, *others) if name in samples}
    return Row(what, f"{own:,.0f} {unit}", f"{theirs:,.0f} ({best})", own / theirs, "{:.2f}x", kept, least)


class Bench(contextlib.ExitStack):
    def __init__(self, flags, scratch: Path) -> None:
        super().__init__()
        self.flags, self.scratch, self.counter = flags, scratch, itertools.count()
        self.workers: dict[str, Worker] = {}

    def peer(self, name: str) -> Worker:
        if name not in self.workers:
            python = sys.executable if name in KERAS else self.flags.torch
            self.workers[name] = self.enter_context(Worker(*PEERS[name], python))
        return self.workers[name]

    def has(self, *modules: str) -> bool:
        """Whether the Python that runs PyTorch has them."""
        script = f"import importlib.util; exit(not all(map(importlib.util.find_spec, {modules})))"
        return not subprocess.call([self.flags.torch, "-c", script])

    @functools.cached_property
    def peers(self) -> list[str]:
        """Those that can run here."""
        if not self.has("torch"):
            return [*KERAS]
        return [*PEERS] if self.flags.bfloat16 or self.peer("PyTorch").ask("has_bfloat16") else [*FLOAT32]

    def empty_cache(self) -> dict[str, str]:
        """Settings under which cnn_raw finds no machine code on disk, the first time that they are used."""
        return {"CNN_RAW_KERNELS": str(self.path())}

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
            keras = {name: samples[name][0] for name in names if name in KERAS}
            hopeless = [name for name, speed in keras.items() if speed < HOPELESS * max(keras.values())]
            names = [name for name in reversed(names) if name not in hopeless]
        return samples


def command(**flags) -> list[str]:
    return [*TRAIN, *(f"--{name}={value}" for name, value in flags.items())]
