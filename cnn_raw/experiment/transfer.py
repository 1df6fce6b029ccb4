"""Starts a run from another run's weights, though the math or the classes may have changed.

Layers are paired by the names and shapes of their variables, in order. None of that run's code is executed.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from cnn_raw import data, nn
from cnn_raw.data.readers.labels import spelling
from cnn_raw.engine import checkpoint
from cnn_raw.engine.build import build_to_fill, make_normalizer, named_variables
from cnn_raw.engine.devices import Machine
from cnn_raw.engine.inference import Classifier
from cnn_raw.engine.loop import Trainer
from cnn_raw.errors import UserError
from cnn_raw.experiment.run_record import saved_normalizer
from cnn_raw.experiment.stored import stored_weights
from cnn_raw.recipes import Recipe
from cnn_raw.records.folder import RunFolder
from cnn_raw.text import counted, listed, notify

Pairs = list[tuple[int, int]]  # an old layer's place in its list, and a new layer's


class Owner(NamedTuple):
    """A layer that has variables of its own."""

    name: str  # as "3.1 Conv2D"
    variables: dict[str, tf.Variable]  # by short name

    @property
    def position(self) -> str:
        return self.name.rpartition(" ")[0]


def owners(variables: Mapping[str, tf.Variable]) -> list[Owner]:
    found: dict[str, dict[str, tf.Variable]] = defaultdict(dict)
    for name, variable in variables.items():
        layer, _, short = name.rpartition("/")
        found[layer][short] = variable
    return [Owner(*item) for item in found.items()]


class Transfer:
    """`normalize` is the earlier run's where that fits these images, since its weights expect its units."""

    def __init__(self, recipe: Recipe, dataset: data.Dataset) -> None:
        assert recipe.init_from
        self.recipe, self.dataset, self.source = recipe, dataset, stored_weights(recipe.init_from)
        self.old_classes = list(self.source.info["class_names"])
        normalize, shape = (
            saved_normalizer(self.source.folder, self.source.info),
            self.source.info["input_shape"],
        )
        axes = slice(None) if isinstance(normalize, data.ZCA) else slice(2, None)
        fits = tuple(shape[axes]) == dataset.shape[axes]
        self.normalize = normalize if fits else make_normalizer(recipe, dataset.train)
        if isinstance(recipe.normalize, str) and (name := self.normalize.state()["name"]) != recipe.normalize:
            notify(f"the weights of {recipe.init_from} expect its normalizer, {name}, so this run takes that")

    def copy_into(self, model: nn.Layer) -> None:
        variables = named_variables(model)
        old, new = owners(checkpoint.read("weights", self.source.files)), owners(variables)
        class_axes = self.class_axes(variables)
        layers = {type(model).__name__: model, **dict(nn.named_layers(model))}

        def likeness(a: Owner, b: Owner) -> int:
            """0 if they do not fit. More shared variables are better; then a layer of the same kind."""
            shared = a.variables.keys() & b.variables.keys()
            for short in shared:
                shape = b.variables[short].shape.as_list()
                for axis in class_axes.get(f"{b.name}/{short}", ()):
                    shape[axis] = len(self.old_classes)
                if (a.variables[short].shape, a.variables[short].dtype) != (shape, b.variables[short].dtype):
                    return 0
            kinds = [kind.__name__ for kind in type(layers[b.name]).__mro__]
            return len(shared) and len(shared) * (len(old) + 1) + (a.name.rpartition(" ")[2] in kinds)

        scores = np.array([[likeness(a, b) for b in new] for a in old]).reshape(len(old), len(new))
        copied = []
        for i, j in by_position(old, new, scores) or self.by_order(old, new, scores):
            self.require_own_names(old[i], new[j])
            for short in old[i].variables.keys() & new[j].variables.keys():
                name = f"{new[j].name}/{short}"
                if self.copy(old[i].variables[short].numpy(), variables[name], class_axes.get(name, ())):
                    copied.append(name)
        self.report(list(variables), set(copied), bool(class_axes.keys() & copied))
        answers = checkpoint.read_array(self.source.files.get("weights.logits.npy"))
        alike = len(copied) == len(variables) and tuple(self.source.info["input_shape"]) == self.dataset.shape
        if alike and answers is not None and not class_axes:
            shape, classes = self.dataset.shape, len(self.old_classes)
            if (
                Classifier(model, self.normalize, shape, classes, Machine(), False)
                .differs_from(answers)
                .any()
            ):
                notify("with these weights the network answers otherwise: its math or a constant differs")

    def require_own_names(self, old: Owner, new: Owner) -> None:
        """Variables of one name are told apart only by their order, which one more or one fewer upsets."""
        there, here = (Counter(short.rstrip("'") for short in side.variables) for side in (old, new))
        for name in there.keys() & here.keys():
            if there[name] != here[name]:
                raise UserError(
                    f"cannot start from {self.recipe.init_from}, as the match is ambiguous: {new.name} has "
                    f"{here[name]} variables named {name}, and had {there[name]}. Give the added one a name="
                )

    def class_axes(self, variables: Mapping[str, tf.Variable]) -> dict[str, list[int]]:
        """The axes that have a place for each class: those that grow when the model is given one more."""
        if self.old_classes == list(self.dataset.class_names):
            return {}
        classes = len(self.dataset.class_names)
        try:
            wider = named_variables(
                build_to_fill(self.recipe, self.normalize, self.dataset.shape, classes + 1)
            )
        except UserError:  # the model ignores its argument
            last = owners(variables)[-1]
            return {
                f"{last.name}/{short}": [-1]
                for short, v in last.variables.items()
                if v.shape[-1:] == [classes]
            }
        grown = {
            name: [
                k
                for k, sizes in enumerate(zip(v.shape, wider[name].shape, strict=True))
                if sizes == (classes, classes + 1)
            ]
            for name, v in variables.items()
            if name in wider
        }
        return {name: axes for name, axes in grown.items() if axes}

    def shared_classes(self) -> dict[int, int]:
        """For each class that the earlier run had too, its number here and its number there."""
        there = {spelling(name): k for k, name in enumerate(self.old_classes)}
        here = enumerate(map(spelling, self.dataset.class_names))
        return {k: there[name] for k, name in here if name in there}

    def copy(self, value: np.ndarray, variable: tf.Variable, class_axes: Sequence[int]) -> bool:
        """Classes are matched by name, and a new class keeps its starting weights."""
        if class_axes:
            shared, mixed = self.shared_classes(), variable.numpy()
            here: list[Any] = [range(size) for size in mixed.shape]
            there = list(here)
            for axis in class_axes:
                here[axis], there[axis] = list(shared), list(shared.values())
            if not shared:
                return False
            mixed[np.ix_(*here)] = value[np.ix_(*there)]
            value = mixed
        variable.assign(value)
        return True

    def by_order(self, old: list[Owner], new: list[Owner], scores: np.ndarray) -> Pairs:
        """The pairing of highest score that keeps the layers' order. It must be the only one."""
        before, after = best_totals(scores), best_totals(scores[::-1, ::-1])[::-1, ::-1]
        best = (scores > 0) & (before[:-1, :-1] + scores + after[1:, 1:] == before[-1, -1])
        pairs = [(i, j) for i, j in np.argwhere(best).tolist()]
        for (i, j), (k, m) in zip(pairs, pairs[1:], strict=False):
            if k <= i or m <= j:
                raise UserError(
                    f"cannot start from {self.recipe.init_from}, as the match is ambiguous: "
                    f"{old[i].name} to {new[j].name}, or {old[k].name} to {new[m].name}? Keep the old "
                    "layers in their places, as by wrapping one with the new layer in a Residual or in a "
                    "layer of your own; or give the new layer's variables other names"
                )
        return pairs

    def report(self, names: list[str], copied: set[str], by_class: bool) -> None:
        source = f"{self.recipe.init_from} (epoch {self.source.epoch})"
        if not copied:
            raise UserError(
                f"cannot start from {source}: none of its layers fits {listed(names, 4)}. "
                "Use that run's recipe and image size"
            )
        layers = list(dict.fromkeys(name.rpartition("/")[0] for name in names if name in copied))
        notify(f"copied {counted(len(copied), 'variable')} from {source}, into {listed(layers, 12)}")
        fresh = [name for name in names if name not in copied]
        if by_class:
            shared = self.shared_classes()
            new = [name for k, name in enumerate(self.dataset.class_names) if k not in shared]
            fresh += [f"the weights of the new classes {listed(new, 8)}"] if new else []
        if fresh:
            notify(f"{listed(fresh, 24)} start afresh")


def normalizer_of_stored_layers(trainer: Trainer) -> data.Normalizer | None:
    """Where the model begins with layers of a stored run, and that run had another normalizer: that one."""
    first = next(iter(trainer.learner.model_variables().values()), None)
    if not (run := getattr(first, "stored_in", None)):
        return None
    folder = RunFolder(run)
    expected = saved_normalizer(folder, folder.read_info())
    pixels = trainer.dataset.train.take([0])
    if np.array_equal(expected(pixels), trainer.feed.normalize(pixels)):
        return None
    notify(f"the layers of {run} expect its normalizer, {expected.state()['name']}, so this run takes that")
    return expected


def by_position(old: list[Owner], new: list[Owner], scores: np.ndarray) -> Pairs:
    """The pairs where no layer has moved: one network is the start of the other, or lies whole inside it.

    An old layer may have been wrapped in its place, so that 3 has become 3.1.
    """

    def within(inner: str, outer: str) -> bool:
        return f"{inner}.".startswith(f"{outer}.")

    blocks = {
        b.position.rsplit(".", depth)[0] + "." for b in new for depth in range(1, b.position.count(".") + 1)
    }
    for fits in (str.__eq__, within):
        whole = []
        for block in ("", *sorted(blocks)):
            pairs = [
                (i, j)
                for i, j in np.argwhere(scores).tolist()
                if fits(new[j].position, block + old[i].position)
            ]
            one_to_one = len({i for i, _ in pairs}) == len({j for _, j in pairs}) == len(pairs)
            if one_to_one and len(pairs) in (len(old), len(new)):
                whole.append(pairs)
        if len(whole) == 1:
            return whole[0]
    return []


def best_totals(scores: np.ndarray) -> np.ndarray:
    """totals[i, j] = the highest score of a pairing, in order, of the first i old and first j new layers."""
    totals = np.zeros(np.add(scores.shape, 1), int)
    for i, row in enumerate(scores):
        totals[i + 1, 1:] = np.maximum.accumulate(np.maximum(totals[i, 1:], totals[i, :-1] + row))
    return totals
