"""The training loop: shuffle, step, validate, checkpoint. step.py holds the tape."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import tensorflow as tf

from cnn_raw import data, nn
from cnn_raw.engine import build, checkpoint
from cnn_raw.engine.devices import Machine, run_graph
from cnn_raw.engine.feed import Batch, Feed
from cnn_raw.engine.inference import Classifier
from cnn_raw.engine.replicas import on_replicas
from cnn_raw.engine.step import Learner, measures, train_step
from cnn_raw.engine.validation import Validator
from cnn_raw.recipes import Recipe
from cnn_raw.records.progress import Progress


class Journal(Protocol):
    """All that is not training: timers, the progress bar, Ctrl-C and files. See experiment/journal.py."""

    progress: Progress

    def watch(self, batches: Iterator[Batch]) -> Iterator[Batch]: ...

    def end_epoch(self, row: dict[str, Any]) -> None: ...

    def save(self, files: dict[str, bytes]) -> None: ...


class Trainer:
    """`learner` holds the network that is trained, and `validator` a copy that is scored and kept."""

    def __init__(
        self, recipe: Recipe, dataset: data.Dataset, normalize: data.Normalizer, machine: Machine
    ) -> None:
        self.recipe, self.dataset, self.machine = recipe, dataset, machine
        self.feed = Feed(recipe, dataset, normalize, machine)
        with tf.device(machine.device):
            copy = build.build_to_fill(recipe, normalize, dataset.shape, len(dataset.class_names))
            build.require_sizes(copy, normalize(dataset.train.take([0])), self.feed.sizes)
        with machine.scope():  # variables live on the device, or on every replica
            model = build.build_to_train(recipe, normalize, dataset, copy)
            self.learner = Learner(recipe, model, build.class_weights(recipe, dataset))
        classifier = Classifier(copy, normalize, machine, mirror=recipe.flip != "none")
        self.validator = Validator(recipe, dataset, classifier, machine)
        self.graphs: dict[tuple, Callable] = {}  # the compiled step, for each shape of batch

    def train(self, journal: Journal) -> None:
        """Goes on from wherever `journal.progress` stands."""
        recipe, learner, progress = self.recipe, self.learner, journal.progress
        while not progress.is_finished(recipe.epochs, recipe.patience, recipe.min_delta):
            epoch = len(progress.history)
            order = data.minibatches(len(self.dataset.train), recipe.batch_size, recipe.seed, epoch)
            for batch in journal.watch(self.feed.batches(order, progress.step)):
                progress.add_step(batch.x.shape[0], self.step(batch))

            row = {
                "epoch": epoch + 1,
                **progress.epoch_means(),
                **self.validator.validate(learner, epoch + 1),
            }
            journal.end_epoch(row)

            files = checkpoint.save("latest", learner.state)  # what a resume needs
            if progress.best is row:
                files |= checkpoint.save("best", self.validator.variables)
            journal.save(files)

    def step(self, batch: Batch) -> dict[str, tf.Tensor]:
        """Updates the weights, and returns the batch's loss and accuracy."""
        machine, shape = self.machine, tuple(batch.x.shape)
        learn = on_replicas(machine.strategy, self.learn) if machine.strategy else self.learn
        with tf.device(machine.device):
            if machine.eager:
                return learn(*batch)
            if shape not in self.graphs:
                # A short last batch comes once an epoch, which does not repay the fast kernels' start-up.
                if shape[0] >= min(self.recipe.batch_size, len(self.dataset.train)):
                    learn = machine.accelerate(learn)
                self.graphs[shape] = tf.function(learn, autograph=False).get_concrete_function(*batch)
            return run_graph(self.graphs[shape], batch)

    def learn(self, x: tf.Tensor, targets: tf.Tensor, rate: tf.Tensor, seed: nn.Seed) -> dict[str, tf.Tensor]:
        step = self.recipe.step or train_step
        return measures(step(self.learner, x, targets, rate, seed), targets)
