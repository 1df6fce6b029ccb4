"""From a reference, such as `raw` or `my_idea.py:RECIPE`, to the object that it names."""

import contextlib
import importlib
import importlib.util
from pathlib import Path
from types import ModuleType
from typing import Any

from cnn_raw import startup
from cnn_raw.errors import UserError
from cnn_raw.recipes import user_code
from cnn_raw.recipes.kinds import Suggested
from cnn_raw.recipes.recipe import Recipe, make

FIXED_PRESETS = (
    "raw", "leaky", "augmented", "vgg", "all_conv", "fast_digits", "fast_small", "fast", "fast_large",
    "resnet20",
)  # fmt: skip
PRESETS = (*FIXED_PRESETS, "finetune")  # which takes settings of its own


def preset_home(name: str) -> str:
    """`vgg` is VGG in recipes/vgg.py, and the fast ones are in recipes/fast.py."""
    return "cnn_raw.recipes." + ("fast" if name.startswith("fast") else name)


def preset(name: str, **settings: Any) -> Recipe:
    """A built-in recipe, with its own settings if it takes any."""
    if name not in PRESETS:
        raise UserError(f"there is no recipe {name!r}. Choose {', '.join(PRESETS)}, or give file.py:NAME")
    found = follow(f"{preset_home(name)}:{name.upper()}")
    if not isinstance(found, Recipe):
        return make(found, **settings).replace(name=name)
    suggested = {field: Suggested(getattr(found, field)) for field in ("epochs", "batch_size")}
    return found.replace(name=name, **suggested | settings)


def resolve(reference: str, **settings: Any) -> Recipe:
    """The recipe that NAME, file.py:NAME or module:NAME stands for. A bare file.py means its RECIPE.

    The name may be that of a function which returns a recipe; `settings` are then its keywords.
    """
    if reference.endswith(".py"):
        reference += ":RECIPE"
    if ":" not in reference:
        return preset(reference.lower(), **settings)
    found = follow(reference)
    if isinstance(found, Recipe):
        return found.replace(name=reference, **settings)
    if not callable(found):
        raise UserError(f'{reference} is not a Recipe. Write RECIPE = preset("raw").replace(model=...)')
    return make(found, **settings).replace(name=reference)


def follow(reference: str) -> Any:
    """The object that file.py:NAME or module:NAME stands for."""
    source, _, name = reference.rpartition(":")
    return member(load(source), name)


def load(source: str) -> ModuleType:
    if source.endswith(".py"):
        path = Path(source).expanduser()
        if path.is_file():
            startup.import_tensorflow()
        return user_code.load_file(path)
    startup.import_tensorflow()
    if source.startswith("cnn_raw."):
        with contextlib.suppress(ModuleNotFoundError):
            return importlib.import_module(source)
    path, top = Path(*source.split(".")).with_suffix(".py") if source.strip(".") else Path(), Path()
    if not path.is_file():  # the installed command does not import from the current folder by itself
        with contextlib.suppress(ImportError, ValueError):
            spec = importlib.util.find_spec(source)
            if spec and spec.origin:
                return importlib.import_module(source)
        raise UserError(f"cannot import the module {source!r}. Install it, or give path/to/file.py:NAME")
    return user_code.load_file(path, top)


def member(module: ModuleType, name: str) -> Any:
    """`name` may be dotted, as in RECIPE.model."""
    value: Any = module
    for part in name.split("."):
        if not hasattr(value, part):
            recipes = ", ".join(key for key, item in vars(module).items() if isinstance(item, Recipe))
            raise UserError(f"{module.__file__} defines no {name!r}. Its recipes: {recipes or 'none'}")
        value = getattr(value, part)
    if not module.__name__.startswith("cnn_raw."):
        user_code.REFERENCED[module, name] = value
    return value
