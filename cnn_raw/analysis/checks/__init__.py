"""Checks of a recipe's math. Each takes a `Subject` and returns its faults in words."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cnn_raw import data
from cnn_raw.analysis.checks.agreement import check_compiled, check_kernels
from cnn_raw.analysis.checks.gradients import check_gradients
from cnn_raw.analysis.checks.inference import check_inference
from cnn_raw.analysis.checks.overfitting import check_overfitting
from cnn_raw.analysis.checks.specimen import Specimen, Subject
from cnn_raw.analysis.checks.variables import check_variables
from cnn_raw.data.split import stratified_order
from cnn_raw.engine.devices import choose_machine
from cnn_raw.experiment.splits import load_splits
from cnn_raw.recipes import Recipe
from cnn_raw.recipes.user_code import users_traceback

CHECKS = {
    "gradients match finite differences in float64": check_gradients,
    "every variable is trained and saved": check_variables,
    "inference treats each image alone": check_inference,
    "compiled code matches eager": check_compiled,
    "fast kernels match plain": check_kernels,
    "one batch is learned by heart": check_overfitting,
}
SAMPLE = 32  # images that the layers build from


class Outcome(NamedTuple):
    claim: str
    faults: list[str] | None  # None where the check was skipped


def check_recipe(recipe: Recipe, *, kernels: str = "auto") -> Iterator[Outcome]:
    """Yields each outcome as it is known. Computes on the CPU, whose rounding the tolerances are set for."""
    machine = choose_machine("cpu", kernels)
    with machine.scope():
        subject = prepare(recipe)
        Specimen(subject).calls(training=True)  # a model that cannot run at all is an error, not six faults
    faults: list[str] = []
    for claim, check in CHECKS.items():
        # A fault of the check before it, compiling, would be blamed on the fast kernels too.
        if check is check_kernels and (faults or not machine.fast):
            yield Outcome(claim, None)
            continue
        try:
            with machine.scope():
                faults = check(subject)
        except Exception as error:  # such as a layer that runs eagerly only, or in float32 only
            faults = [users_traceback(error) or f"{type(error).__name__}: {error}"]
        yield Outcome(claim, faults)


def prepare(recipe: Recipe) -> Subject:
    dataset = load_splits(recipe)
    sample = dataset.train.subset(stratified_order(dataset.train.labels, np.random.default_rng(0))[:SAMPLE])
    x = data.fit_normalizer(recipe.normalize, dataset.train.spread(2000))(sample.images)
    return Subject(recipe, x, data.one_hot(sample.labels, len(dataset.class_names)))
