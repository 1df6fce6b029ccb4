"""What the fast kernels make of each layer in a training step, and where the step's time goes."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import tensorflow as tf

from cnn_raw import kernels, nn
from cnn_raw.engine.build import fit_to_data, make_normalizer
from cnn_raw.engine.devices import choose_machine
from cnn_raw.engine.feed import Batch
from cnn_raw.engine.loop import Trainer
from cnn_raw.errors import UserError
from cnn_raw.experiment.splits import load_splits
from cnn_raw.recipes import Recipe
from cnn_raw.text import format_table

NO_LAYER, REST = "the loss and the update", "the rest"


class KernelRow(NamedTuple):
    layer: str
    kernels: list[str]  # what its operations became, forward and backward
    milliseconds: float  # on all cores together


@dataclass(frozen=True)
class KernelTable:
    """`print` shows all of it."""

    title: str
    rows: list[KernelRow]
    plain: list[tuple[str, str]]  # a layer, and an operation of it that runs as it stands, with the reason

    def __str__(self) -> str:
        total = sum(row.milliseconds for row in self.rows)
        rows = [(name, ", ".join(how), f"{ms:.2f}", f"{ms / total:.0%}") for name, how, ms in self.rows]
        table = [("layer", "became", "ms", "share"), *rows, ("total", "", f"{total:.2f}", "")]
        plain = "These run plain:\n" + format_table(self.plain, "<<")
        return "\n\n".join([self.title, format_table(table, "<<"), *([plain] if self.plain else [])])


@contextlib.contextmanager
def scoping(layers: Sequence[nn.Layer]) -> Iterator[None]:
    """Gives the operations of layer k, and of its gradient, the name scope "layer.k."."""
    places = {id(layer): k for k, layer in enumerate(layers)}

    def scoped(call: Callable) -> Callable:
        def scoped_call(layer: nn.Layer, *arguments: Any, **options: Any) -> Any:
            with tf.name_scope(f"layer.{places[id(layer)]}." if id(layer) in places else "other"):
                return call(layer, *arguments, **options)

        return scoped_call

    with contextlib.ExitStack() as stack:
        for kind, call in {type(layer): type(layer).__call__ for layer in layers}.items():
            stack.enter_context(mock.patch.object(kind, "__call__", scoped(call)))
        yield


def last_step(recipe: Recipe) -> tuple[Trainer, Batch]:
    """A trainer on the fast kernels, and a full batch. With `resize`, it is of the last size."""
    machine = choose_machine("cpu", training=recipe.precision)
    if not machine.fast:
        raise UserError(f"this recipe would not use the fast kernels here: it trains on {machine}")
    dataset = load_splits(recipe)
    recipe = fit_to_data(recipe, dataset)
    trainer = Trainer(recipe, dataset, make_normalizer(recipe, dataset.train), machine)
    return trainer, trainer.feed.batch(
        trainer.feed.steps - 1, np.arange(min(recipe.batch_size, len(dataset.train)))
    )


def tabulate_kernels(recipe: Recipe) -> KernelTable:
    """Compiles one training step for the CPU, and times it. Layers that share a loop share its time."""
    trainer, batch = last_step(recipe)
    named, machine = dict(nn.named_layers(trainer.learner.model)), trainer.machine
    names = list(named)
    with scoping([*named.values()]):
        lines = kernels.explain(trainer.learn, *batch, bfloat16=machine.bfloat16)
    became: dict[str, dict[str, None]] = {name: {} for name in (*names, NO_LAYER, REST)}
    times, plain = dict.fromkeys(became, 0.0), dict[tuple[str, str], None]()
    for line in lines:
        found = (re.findall(r"layer\.(\d+)\.", scope) for scope in line.scopes)
        owners = list(dict.fromkeys(names[int(places[-1])] for places in found if places))
        owners = [REST] if line.how == "rest" else owners or [NO_LAYER]
        for name in owners:
            became[name][line.what if line.how == "rest" else line.how] = None
            times[name] += (line.milliseconds or 0) / len(owners)
            if line.how == "plain":
                plain[name, line.what] = None
    title = f"One training step on {batch.shape[0]:,} images, on {machine}. Times are summed over the cores."
    return KernelTable(title, [KernelRow(n, [*how], times[n]) for n, how in became.items() if how], [*plain])
