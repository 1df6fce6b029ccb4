"""Trains each recipe of a comparison on each seed, and keeps the runs for the next time."""

import hashlib
import json
import re
import uuid
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

import cnn_raw
from cnn_raw.analysis.comparison import Comparison
from cnn_raw.data import Dataset, load_dataset
from cnn_raw.engine.divergence import Diverged
from cnn_raw.engine.traces import Traces
from cnn_raw.errors import UserError
from cnn_raw.experiment.splits import load_splits
from cnn_raw.recipes import Recipe
from cnn_raw.recipes.recipe import CODE
from cnn_raw.recipes.saving import save_recipe
from cnn_raw.records.folder import RunFolder
from cnn_raw.text import notify, printable

MATH = ("data", "engine", "kernels", "nn", "optim", "recipes")  # the parts whose edits can change a result


def common_settings(baseline: Recipe) -> dict[str, Any]:
    """The fields that decide the validation images and the first seed, which all recipes must share."""
    return {
        "data": baseline.data,
        "limit": baseline.limit,
        "skip_bad": baseline.skip_bad,
        "val_fraction": baseline.val_fraction or 0.1,
        "split_seed": baseline.seed if baseline.split_seed is None else baseline.split_seed,
        "seed": baseline.seed,
    }


def identity(recipe: Recipe, dataset: Dataset, machine: Mapping[str, Any]) -> str:
    """Changes with anything but the seed that decides a result, so that a stale run is never reused."""
    fields, files = save_recipe(recipe.replace(seed=0, name="", data=dataset.fingerprint()))
    if any(str(fields[field]).startswith("python:") for field in CODE):
        return uuid.uuid4().hex[:10]  # code with no file could have been edited unseen
    package = Path(cnn_raw.__file__).parent
    sources = [path.read_bytes() for part in MATH for path in sorted((package / part).rglob("*.py"))]
    start = RunFolder(recipe.init_from).read_result() if recipe.init_from else None
    settings = json.dumps([fields, machine, start], sort_keys=True).encode()
    return hashlib.sha256(b"\0".join([settings, *files.values(), *sources])).hexdigest()[:10]


def trial(recipe: Recipe, out: Path, **options: Any) -> tuple[float, float, str]:
    """Validation accuracy and seconds, NaN if the run diverges, and the same in words."""
    result, _ = RunFolder(out).read_result()
    earlier = "  (trained earlier)" if result else ""
    try:
        result = result or cnn_raw.fit(recipe, out, resume=True, quiet=True, test=False, **options).result
    except Diverged as error:
        return np.nan, np.nan, str(error).partition(". ")[0]
    except KeyboardInterrupt as stop:
        stop.args = ("Stopped. The same command picks up from here.",)
        raise
    accuracy, seconds = result["val_accuracy"], result["total_seconds"]
    return accuracy, seconds, f"{accuracy:7.2%}  {seconds:6.1f} s{earlier}"


def compare_recipes(
    recipes: Mapping[str, Recipe],
    seeds: int = 5,
    out: Path | str = "runs/compare",
    *,
    quiet: bool = False,
    **machine: Any,
) -> Comparison:
    """The first recipe is the baseline. `machine` is `fit`'s device, replicas, kernels and eager."""
    if len(recipes) < 2 or seeds < 2:
        raise UserError("a comparison needs two recipes or more, and two seeds or more")
    common = common_settings(next(iter(recipes.values())))
    for name, recipe in recipes.items():
        for field in ("data", "limit"):
            if getattr(recipe, field) != common[field]:
                notify(printable(f"{name} takes the baseline's {field}, {common[field]}"))
    recipes = {name: recipe.replace(**common) for name, recipe in recipes.items()}
    read = cache(lambda size: load_dataset(common["data"], image_size=size, skip_bad=common["skip_bad"]))
    folders, traces = {}, Traces()  # a recipe is compiled once, for all its seeds
    for name, recipe in recipes.items():
        slug = re.sub(r"[^\w.=+-]+", "_", name)[-60:].strip("._")
        folders[name] = Path(out, f"{slug}-{identity(recipe, read(recipe.image_size), machine)}")
    accuracy, seconds = ({name: np.empty(seeds) for name in recipes} for _ in range(2))
    for k, seed in enumerate(range(common["seed"], common["seed"] + seeds)):
        for name, recipe in recipes.items():  # in turn, so that a busy spell slows them all alike
            run = recipe.replace(seed=seed), folders[name] / f"seed_{seed}"
            options = {"dataset": read(recipe.image_size), "traces": traces, **machine}
            accuracy[name][k], seconds[name][k], words = trial(*run, **options)
            if not quiet:
                print(printable(f"seed {seed}  {name:{max(map(len, recipes))}}  {words}"), flush=True)
    val = load_splits(recipe, read(recipe.image_size)).val
    assert val is not None
    guessing = np.bincount(val.labels).max() / len(val)
    return Comparison(accuracy, seconds, len(val), common["data"], folders, guessing)
