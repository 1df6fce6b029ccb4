"""Trains each recipe of a comparison on each seed, and keeps the runs for the next time."""

import re
from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

import cnn_raw
from cnn_raw.analysis.comparison import SHARED, Comparison, Trial, is_own, read_curves
from cnn_raw.data import Dataset
from cnn_raw.engine.build import fit_to_data
from cnn_raw.engine.divergence import Diverged
from cnn_raw.engine.traces import Traces
from cnn_raw.errors import UserError
from cnn_raw.experiment.identity import identity
from cnn_raw.experiment.leaks import unseen_split_seed
from cnn_raw.experiment.splits import load_splits, read_source
from cnn_raw.figures.curves import BOOKKEEPING
from cnn_raw.recipes import Recipe
from cnn_raw.recipes.recipe import CODE, SETTINGS
from cnn_raw.records.folder import RunFolder
from cnn_raw.records.sealed import checksum, write_atomically
from cnn_raw.text import notify, printable

SEAL = "trial.sha256"  # of a finished trial's records, as the comparison left them


def compare_recipes(
    recipes: Mapping[str, Recipe],
    seeds: int = 5,
    out: Path | str = "runs/compare",
    *,
    test: bool = False,
    quiet: bool = False,
    **machine: Any,
) -> Comparison:
    """The first recipe is the baseline. `machine` is `fit`'s device, replicas, kernels and eager.

    With `test`, each run's kept weights are scored on the test set too.
    """
    if len(recipes) < 2 or seeds < 2:
        raise UserError("a comparison needs two recipes or more, and two seeds or more")
    recipes, sources = on_common_data(recipes)
    baseline = next(iter(recipes))
    splits, first = load_splits(recipes[baseline], sources[baseline]), recipes[baseline].seed
    if test and not splits.test:
        raise UserError(f"{splits.name} has no test set. Leave --test out")
    folders, traces = {}, Traces()  # a recipe is compiled once, for all its seeds
    for name, recipe in recipes.items():
        slug = re.sub(r"[^\w.=+-]+", "_", name)[-60:].strip("._")
        folders[name] = Path(out, f"{slug}-{identity(recipe, sources[name], **machine)}").expanduser()
    trials: dict[str, list[Trial]] = {name: [] for name in recipes}
    settings = differing_settings(recipes)
    for seed in range(first, first + seeds):
        for name, recipe in recipes.items():  # in turn, so that a busy spell slows them all alike
            path = trial_folder(folders[name], seed, fit_to_data(recipe, splits).epochs)
            options = {"dataset": sources[name], "traces": traces, **machine}
            numbers, words = train_trial(recipe.replace(seed=seed), path, test, **options)
            trials[name].append(Trial(seed, numbers, path, settings[name]))
            if not quiet:
                print(printable(f"seed {seed}  {name:{max(map(len, recipes))}}  {words}"), flush=True)
    assert splits.val is not None
    guessing = np.bincount(splits.val.labels).max() / len(splits.val)
    judge = choose_judge((recipe.select for recipe in recipes.values()), trials)
    return Comparison(trials, len(splits.val), recipes[baseline].data, judge, guessing)


def on_common_data(recipes: Mapping[str, Recipe]) -> tuple[dict[str, Recipe], dict[str, Dataset]]:
    """The recipes with the baseline's data, split and first seed; and the data as each of them reads it."""
    baseline = next(iter(recipes.values()))
    common = {field: getattr(baseline, field) for field in SHARED}
    common["val_fraction"] = baseline.val_fraction or 0.1
    read: dict[object, Dataset] = {}
    alike, sources = {}, {}
    for name, recipe in recipes.items():
        for field in ("data", "limit"):
            if getattr(recipe, field) != common[field]:
                notify(f"{name} takes the baseline's {field}, {common[field]}")
        alike[name], shaping = recipe.replace(**common), (recipe.image_size, recipe.keep_proportions)
        if shaping not in read:
            read[shaping] = read_source(alike[name])
        sources[name] = read[shaping]
    split_seed = unseen_split_seed(list(alike.values()), next(iter(sources.values())))
    return {name: recipe.replace(split_seed=split_seed) for name, recipe in alike.items()}, sources


def differing_settings(recipes: Mapping[str, Recipe]) -> dict[str, dict[str, Any]]:
    """Each recipe's fields and own settings, but for code and for what is the same in all."""
    fields = [field for field in SETTINGS if field not in CODE]
    values = {name: {f: getattr(r, f) for f in fields} | dict(r.settings) for name, r in recipes.items()}
    return {
        name: {key: v for key, v in own.items() if any(other.get(key) != v for other in values.values())}
        for name, own in values.items()
    }


def choose_judge(selects: Iterable[str], trials: Mapping[str, list[Trial]]) -> str:
    """The first `select` of an own validation metric that every recipe has; or else accuracy."""
    for select in selects:
        key = select.partition(":")[2]
        numbers = [trial.numbers for runs in trials.values() for trial in runs if trial.numbers]
        if key.startswith("val_") and is_own(key) and numbers and all(key in found for found in numbers):
            return select
    return "max:val_accuracy"


def seal_of(path: Path) -> str:
    records = [path / name for name in ("run.json", "metrics.jsonl", "result.json")]
    return checksum(b"\0".join(record.read_bytes() if record.exists() else b"" for record in records))


def trial_folder(parent: Path, seed: int, epochs: int) -> Path:
    """seed_N. If that run has been changed since, it is left as it is, and seed_N_2 takes its place."""
    for attempt in count(1):
        folder = RunFolder(parent / (f"seed_{seed}" if attempt == 1 else f"seed_{seed}_{attempt}"))
        if not folder.holds_run():
            break
        if (folder.path / SEAL).exists():
            if (folder.path / SEAL).read_text() == seal_of(folder.path):
                break
        elif not folder.read_result()[0] and folder.read_info()["recipe"]["epochs"] == epochs:
            break  # it was cut off, and `fit` holds it to its other settings
        notify(f"{folder.path} has been changed since it was compared, so it is not used")
    return folder.path


def train_trial(recipe: Recipe, path: Path, test: bool, **options: Any) -> tuple[dict[str, Any], str]:
    """The run's numbers, or none if it diverges; and its outcome in words. A finished run is only read."""
    result, _ = RunFolder(path).read_result()
    earlier = "  (trained earlier)" if result else ""
    if not result or (test and result["test_accuracy"] is None):
        try:
            result = cnn_raw.fit(recipe, path, resume=True, quiet=True, test=test, **options).result
        except Diverged as error:
            return {}, str(error).partition(". ")[0]
        except KeyboardInterrupt as stop:
            stop.args = ("Stopped. The same command picks up from here.",)
            raise
        write_atomically(path / SEAL, seal_of(path))
    row = read_curves(path).history[result["best_epoch"] - 1]
    found = {key: value for key, value in row.items() if key not in BOOKKEEPING} | result
    numbers = {k: v for k, v in found.items() if isinstance(v, int | float) and (test or k[:5] != "test_")}
    return numbers, f"validation {result['val_accuracy']:7.2%}  {result['total_seconds']:6.1f} s{earlier}"
