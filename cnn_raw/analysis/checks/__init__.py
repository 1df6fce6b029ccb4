"""Checks of a recipe's math. Each takes a `Subject` and returns its faults in words, or None if it skips."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from cnn_raw.analysis.checks.agreement import check_compiled, check_inference, check_kernels
from cnn_raw.analysis.checks.derivatives import check_gradients, check_second_derivatives
from cnn_raw.analysis.checks.specimen import Specimen, Subject
from cnn_raw.analysis.checks.training import check_overfitting, check_step, check_variables
from cnn_raw.engine.devices import choose_machine
from cnn_raw.errors import UserError
from cnn_raw.experiment.splits import load_splits
from cnn_raw.recipes import Recipe
from cnn_raw.recipes.user_code import users_traceback

# Each claim, its check, and an earlier check whose fault this one would only report again.
CHECKS: list[tuple[str, Callable, Callable | None]] = [
    ("gradients match finite differences in float64", check_gradients, None),
    ("second derivatives match too", check_second_derivatives, check_gradients),
    ("inference treats each image alone", check_inference, None),
    ("compiled code matches eager", check_compiled, None),
    ("fast kernels match plain", check_kernels, check_compiled),
    ("every variable is trained and saved", check_variables, None),
    ("the recipe's own step descends its own loss", check_step, None),
    ("one batch is learned by heart", check_overfitting, None),
]


class Outcome(NamedTuple):
    claim: str
    faults: list[str] | None  # None where the check was skipped


def check_recipe(recipe: Recipe, *, kernels: str = "auto") -> Iterator[Outcome]:
    """Yields each outcome as it is known. Computes on the CPU, whose rounding the tolerances are set for."""
    machine = choose_machine("cpu", kernels)
    with machine.scope():
        subject = Subject(recipe, load_splits(recipe), machine)
        Specimen(subject).calls(training=True)  # a model that cannot run at all is an error, not eight faults
    found: dict[Callable | None, list[str] | None] = {}
    errors = set()
    for claim, check, prerequisite in CHECKS:
        try:
            with machine.scope():
                found[check] = None if found.get(prerequisite) else check(subject)
        except Exception as error:  # such as a layer that runs eagerly only, or in float32 only
            words = str(error) if isinstance(error, UserError) else users_traceback(error)
            words = words or f"{type(error).__name__}: {error}"
            found[check] = None if words in errors else [words]
            errors.add(words)
        yield Outcome(claim, found[check])
