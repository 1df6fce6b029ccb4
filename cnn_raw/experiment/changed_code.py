"""Makes sure that a run answers as it was trained, and names the files that have changed if it does not.

Beside each epoch's weights lie their logits for a few made-up images. Any change in what the network computes
shows in those, wherever it was made, while a harmless edit or an upgrade passes.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cnn_raw import nn
from cnn_raw.engine import checkpoint
from cnn_raw.engine.build import named_variables
from cnn_raw.engine.inference import Classifier
from cnn_raw.errors import UserError
from cnn_raw.recipes import Recipe
from cnn_raw.recipes.recipe import CODE
from cnn_raw.recipes.saving import save_recipe, without_folder
from cnn_raw.recipes.sources import PACKAGE, package_files
from cnn_raw.records.sealed import checksum
from cnn_raw.text import listed, notify

FORMULAS = ("nn", "optim", "pretrained", "recipes", "engine", "data", "kernels")  # parts of the package


def formula_files(recipe: Recipe, model: nn.Layer) -> dict[str, str]:
    """A short hash of each file that decides what the recipe computes."""
    files = {without_folder(name): text for name, text in save_recipe(recipe)[1].items()}
    copied = {Path(name).name for name in files}
    layers = [model, *(layer for _, layer in nn.named_layers(model))]
    for function in [*(getattr(recipe, name) for name in CODE), *(type(layer).__call__ for layer in layers)]:
        path = Path(getattr(getattr(function, "__code__", None), "co_filename", ""))
        if path.name not in copied and not path.is_relative_to(PACKAGE) and path.is_file():
            files[path.name] = path.read_bytes()  # a script or a library, of which the run has no copy
    ours = {name: text for name, text in package_files(*FORMULAS).items() if "/readers/" not in name}
    return {name: checksum(text)[:16] for name, text in (files | ours).items()}


def changed_files(info: Mapping[str, Any], recipe: Recipe, model: nn.Layer) -> list[str]:
    """Those of the run's formula files that are now otherwise: the user's first, then nn/."""
    now, then = formula_files(recipe, model), info["formula_files"]
    changed = [name for name in now if then.get(name, now[name]) != now[name]]
    order = [f"cnn_raw/{part}/" for part in FORMULAS]
    return sorted(changed, key=lambda name: [name.startswith(part) for part in order][::-1])


def has_changed(files: list[str]) -> str:
    return f"{listed(files, 8)} {'has' if len(files) == 1 else 'have'} changed since the run was trained"


def restore_as_trained(
    files: Mapping[str, bytes], classifier: Classifier, recipe: Recipe, info: Mapping[str, Any], allowed: bool
) -> bool:
    """Gives the classifier the `weights.*` of `files`. Returns whether it answers as it did with them.

    Other answers are refused, unless they are `allowed`. Runs of format 1 hold none to compare with.
    """
    answers = checkpoint.read_array(files.get("weights.logits.npy"))
    try:  # a layer may have been renamed or moved; the answers then show whether that was harmless
        checkpoint.restore("weights", files, named_variables(classifier.model), by_order=answers is not None)
    except UserError as error:
        changed = changed_files(info, recipe, classifier.model)
        raise UserError(f"{has_changed(changed)}, and {error}" if changed else str(error)) from None
    if answers is None or not (differing := classifier.differs_from(answers)).any():
        return True
    changed = changed_files(info, recipe, classifier.model)
    if not changed and np.mean(differing) < 0.5:  # another processor's rounding can tip a hard threshold
        return True
    unseen = "none of its files has changed, so look at what they read: a setting, a global or a library"
    fault = f"the network no longer computes what it did: {has_changed(changed) if changed else unseen}"
    if not allowed:
        raise UserError(
            f"{fault}. Undo that; or, to use the old weights under the new math, add --allow_changed_code "
            "(in Python, allow_changed_code=True)"
        )
    notify(fault)
    return False
