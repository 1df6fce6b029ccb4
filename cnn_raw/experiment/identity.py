"""A name for all that decides a run's result but its seed, so that `compare` never reuses a stale run.

The math is hashed as the graphs that it is traced into. So what counts is the code that would run now, with
whatever it reads, wherever it lives. An edit that changes no graph changes no name.
"""

import ast
import functools
import hashlib
import json
import uuid
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from cnn_raw import data
from cnn_raw.engine.build import fit_to_data
from cnn_raw.engine.devices import Machine, choose_machine
from cnn_raw.engine.loop import Trainer
from cnn_raw.experiment.splits import load_splits
from cnn_raw.experiment.stored import stored_weights
from cnn_raw.recipes import Recipe
from cnn_raw.recipes.recipe import CODE
from cnn_raw.recipes.saving import save_recipe
from cnn_raw.recipes.sources import package_files

UNTRACED = ("data", "engine", "kernels")  # parts of the package that act outside of the graphs too


def identity(recipe: Recipe, dataset: data.Dataset, **options: Any) -> str:
    """`dataset` is not yet split. `options` are `fit`'s device, replicas, kernels and eager."""
    options = {name: value for name, value in options.items() if value is not None}
    machine = choose_machine(**options, training=recipe.precision)  # before TensorFlow's first operation
    splits = load_splits(recipe, dataset)
    recipe = fit_to_data(recipe, splits).replace(seed=0, name="", data=splits.fingerprint())
    fields, files = save_recipe(recipe.replace(init_from=None))
    settings = {name: value for name, value in fields.items() if name not in CODE}
    parts = [json.dumps([settings, options], sort_keys=True).encode()]
    parts += map(without_comments, package_files(*UNTRACED).values())
    if recipe.init_from:
        start = stored_weights(recipe.init_from)
        parts += [
            *start.files.values(),
            json.dumps([start.info["class_names"], start.info["normalizer"]]).encode(),
        ]
    # A normalizer that is fitted follows from its name and the data, and fitting can be slow.
    normalize = data.MinMax(0, 255) if isinstance(recipe.normalize, str) else recipe.normalize
    trainer = Trainer(recipe, splits, normalize, Machine())
    traced = [] if machine.eager else list(behaviour(trainer))
    if machine.eager or hasattr(trainer.learner.step, "after_epoch") or any(b"PyFunc" in p for p in traced):
        if any(str(fields[name]).startswith("python:") for name in CODE):
            return uuid.uuid4().hex[:10]  # Python that no graph shows, and that has no file to hash
        texts = files | package_files("nn", "optim", "pretrained", "recipes")
        parts += [json.dumps(fields).encode(), *map(without_comments, texts.values())]
    return hashlib.sha256(b"\0".join(parts + traced)).hexdigest()[:10]


@functools.cache
def without_comments(text: bytes) -> bytes:
    return ast.unparse(ast.parse(text)).encode()


def behaviour(trainer: Trainer) -> Iterator[bytes]:
    """The rates, and each graph that a run uses, with the starting values of what it touches."""
    feed, classifier = trainer.feed, trainer.validator.classifier
    yield np.array([feed.rate(step) for step in range(0, feed.steps, 1 + feed.steps // 100_000)]).tobytes()
    rows = np.arange(min(trainer.recipe.batch_size, len(feed.split)))
    pixels, batch = tf.constant(feed.split.take(rows)), feed.batch(0, rows)
    given = feed.rows(0, rows)
    calls: list[tuple] = [(partial(feed.prepare, feed.sizes[0]), *given), (trainer.learn, *batch)]
    calls.append((classifier.infer, pixels))
    if trainer.recipe.metrics:
        calls.append((partial(classifier.own_means, trainer.recipe.metrics), pixels, given.examples[1]))
    for function, *arguments in calls:
        graph = tf.function(function, autograph=False).get_concrete_function(*arguments)
        definition = graph.graph.as_graph_def()
        yield from nodes(definition.node, {f.signature.name: f for f in definition.library.function})
        values = [*graph.variables, *(t for t in graph.captured_inputs if t.dtype != tf.resource)]
        yield from sorted(hashlib.sha256(np.asarray(value.numpy()).tobytes()).digest() for value in values)


def nodes(graph: Iterable[Any], functions: Mapping[str, Any]) -> Iterator[bytes]:
    """Each operation with its inputs and attributes. The functions that it calls have names that vary."""
    for node in graph:
        yield " ".join([node.op, *node.input]).encode()
        for key in sorted(key for key in node.attr if not key.startswith("_")):
            value = node.attr[key]
            called = [f.name for f in (value.func, *value.list.func) if f.name]
            for name in called:
                yield from nodes(functions[name].node_def, functions)
            if not called:
                yield hashlib.sha256(value.SerializeToString(deterministic=True)).digest()
