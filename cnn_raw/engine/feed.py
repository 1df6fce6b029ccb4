"""From the training split to the batch of each step, which depends on the seed and the step alone."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from cnn_raw import data
from cnn_raw.engine.build import make_schedule
from cnn_raw.engine.devices import HOST, Machine
from cnn_raw.engine.frozen_front import FrozenFront
from cnn_raw.recipes import Recipe

MOST_BYTES_ON_DEVICE = 2**30  # larger data is sent batch by batch
MODEL, PIXELS, AUGMENT = range(3)  # what a seed is for


class Batch(NamedTuple):
    x: tf.Tensor  # normalized, [N, H, W, C]
    targets: tf.Tensor  # [N, classes]
    rate: tf.Tensor
    seed: tf.Tensor


class Feed:
    def __init__(
        self,
        recipe: Recipe,
        dataset: data.Dataset,
        normalize: data.Normalizer,
        machine: Machine,
        on_touch: Callable | None = None,
        front: FrozenFront | None = None,
    ) -> None:
        self.recipe, self.split, self.normalize, self.machine = recipe, dataset.train, normalize, machine
        self.classes, self.schedule = len(dataset.class_names), make_schedule(recipe)
        self.steps_per_epoch = math.ceil(len(self.split) / recipe.batch_size)
        self.steps = recipe.epochs * self.steps_per_epoch
        self.augmentation = data.Augmentation(
            **{field.name: getattr(recipe, field.name) for field in dataclasses.fields(data.Augmentation)}
        )
        height, width, channels = self.split.shape
        self.sizes = [(max(round(height * f), 1), max(round(width * f), 1)) for f in recipe.resize]
        self.preparers = {
            size: machine.compile(partial(self.prepare, size), on_touch=on_touch) for size in self.sizes
        }
        self.front, self.on_device = front, None
        if (
            not front
            and machine.device != HOST
            and len(self.split) * height * width * channels <= MOST_BYTES_ON_DEVICE
        ):
            with tf.device(machine.device):
                self.on_device = tf.identity(self.split.images)

    def rate(self, step: int) -> float:
        return self.recipe.learning_rate * float(self.schedule(step, self.steps))

    def prepare(
        self, size: tuple[int, int], pixels: tf.Tensor, examples: tf.Tensor, step: tf.Tensor
    ) -> tuple:
        """`examples` [2, N] holds each image's row in the split, and its label."""
        # The second integer leaves room for each replica to add its number.
        seeds = [tf.stack([(3 * self.recipe.seed + use) % (2**31 - 1), step * 4096]) for use in range(3)]
        targets = data.one_hot(examples[1], self.classes)
        if self.front:  # which has given its output in place of pixels
            return pixels, targets, seeds[MODEL]
        pixels = self.augmentation(pixels, examples[0], step // self.steps_per_epoch, seeds[PIXELS])
        x = self.normalize(data.resize(pixels, size))
        if self.recipe.augment:
            x, targets = self.recipe.augment(x, targets, seeds[AUGMENT])
        return x, targets, seeds[MODEL]

    def batch(self, step: int, rows: np.ndarray) -> Batch:
        if self.front:
            pixels = tf.constant(self.front.inputs(self.split.subset(rows)))
        elif self.on_device is None:
            pixels = tf.constant(self.split.take(rows))
        else:
            pixels = tf.gather(self.on_device, rows)
        prepare = self.preparers[self.sizes[step * len(self.sizes) // self.steps]]
        examples = tf.constant(np.array([rows, self.split.labels[rows]], np.int64))
        x, targets, seed = prepare(pixels, examples, tf.constant(np.array(step, np.int64)))
        return Batch(x, targets, tf.constant(np.array(self.rate(step), np.float32)), seed)

    def batches(self, order: Iterable[np.ndarray], step: int) -> Iterator[Batch]:
        """An epoch's batches from `step` on. Each is prepared while the one before it trains."""
        if self.front:
            self.front.remember(self.split)
        done, order = step % self.steps_per_epoch, list(order)
        # A few images would count for as much as a whole batch, in the update and in batch norm's averages.
        if len(order) > 1 and len(order[-1]) < len(order[0]) / 4 and not self.recipe.format_1:
            order[-2:] = np.array_split(np.concatenate(order[-2:]), 2)
        batches = itertools.starmap(self.batch, enumerate(order[done:], step))
        if self.machine.eager:  # a debugger follows one thread
            yield from batches
            return
        with ThreadPoolExecutor(1) as thread:
            ahead = thread.submit(next, batches, None)
            while (batch := ahead.result()) is not None:
                ahead = thread.submit(next, batches, None)
                yield batch
