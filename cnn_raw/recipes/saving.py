"""A recipe as JSON, and back. Code is saved as a reference, in one of four forms:

preset:raw                       that field of a built-in recipe
cnn_raw.optim:Adam               a public name of nn or optim
code/0/my_idea.py:RECIPE.model   a name in a user's file, of which the run keeps a copy
python:net                       an object with no file, such as a notebook's function
"""

import importlib
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from cnn_raw.errors import UserError
from cnn_raw.recipes import user_code
from cnn_raw.recipes.recipe import CODE, Recipe
from cnn_raw.recipes.references import PRESETS, member, preset, preset_home, resolve
from cnn_raw.records.folder import RunFolder

LIBRARY = ("cnn_raw.nn", "cnn_raw.optim")


@dataclass(frozen=True)
class Unsaved:
    """Stands in for code that had no file."""

    field: str
    name: str

    def __call__(self, *args: object) -> NoReturn:
        raise UserError(
            f"this run's {self.field}, {self.name}, was defined in a notebook or script, so the run has no "
            "copy. Pass it again: load_run(path, recipe=...) or fit(recipe, path, resume=True)"
        )


def save_recipe(recipe: Recipe) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The fields as JSON values, and the user's files by their place in the run folder."""
    fields = {
        name: list(value) if isinstance(value, tuple) else value for name, value in vars(recipe).items()
    }
    files: dict[str, bytes] = {}
    folders: dict[ModuleType, str] = {}
    for field in CODE:
        value = fields[field]
        if value is None or isinstance(value, str):
            continue
        fields[field] = next((reference for reference, known in built_in(field) if known is value), None)
        home = next(((module, name) for module, name, known in users(field, value) if known is value), None)
        if fields[field] is None and home:
            folder = folders.setdefault(home[0], f"code/{len(folders)}")
            sources = user_code.sources(home[0])
            files.update({f"{folder}/{name}": text for name, text in sources.items()})
            fields[field] = f"{folder}/{next(iter(sources))}:{home[1]}"
        elif fields[field] is None:
            fields[field] = "python:" + getattr(value, "__name__", type(value).__name__)
    return fields, files


def built_in(field: str) -> Iterator[tuple[str, Any]]:
    for name in PRESETS:
        if preset_home(name) in sys.modules:
            yield f"preset:{name}", getattr(preset(name), field)
    for module in map(importlib.import_module, LIBRARY):
        yield from ((f"{module.__name__}:{name}", getattr(module, name)) for name in module.__all__)


def users(field: str, value: Any) -> Iterator[tuple[ModuleType, str, Any]]:
    """What users' files offer. The running script is left out: loading it would train again."""
    home = sys.modules.get(getattr(value, "__module__", None) or "")
    modules = [*reversed(user_code.LOADED)]
    has_file = str(getattr(home, "__file__", "")).endswith(".py")
    if home and has_file and home.__name__.split(".")[0] not in ("__main__", "cnn_raw"):
        modules.append(home)
    members = [(module, name, item) for module in modules for name, item in vars(module).items()]
    members += [(module, name, item) for (module, name), item in user_code.MEMBERS.items()]
    for module, name, item in members:
        yield (
            (module, f"{name}.{field}", getattr(item, field))
            if isinstance(item, Recipe)
            else (module, name, item)
        )


def saved_recipe(folder: RunFolder, info: Mapping[str, Any], trust_code: bool) -> Recipe:
    """Executes nothing but this package, unless `trust_code` allows the run's own files."""
    fields = info["recipe"]
    references = {field: fields[field] for field in CODE if ":" in (fields[field] or "")}
    for source in (reference.rpartition(":")[0] for reference in references.values()):
        if source not in ("preset", "python", *LIBRARY) and not trust_code:
            raise UserError(
                f"opening this run executes the code in {folder.path / source}. "
                "If you trust it, add --trust_code (in Python, trust_code=True)"
            )
    folder.read_files(info, "code/")  # refuses a copy that is not what was trained
    code = {field: load_code(field, reference, folder.path) for field, reference in references.items()}
    return Recipe(**{**fields, **code})


def load_code(field: str, reference: str, folder: Path) -> Any:
    source, _, name = reference.rpartition(":")
    if source == "preset":
        return getattr(preset(name), field)
    if source == "python":
        return Unsaved(field, name)
    if source in LIBRARY:
        return getattr(importlib.import_module(source), name)
    return member(user_code.load_file(folder / source, folder.joinpath(*Path(source).parts[:2])), name)


def find_recipe(reference: str | None, resumed: Path | str | None, trust_code: bool) -> Recipe:
    """The recipe that `reference` names; with none, that of the `resumed` run, or else raw."""
    if reference or not resumed:
        return resolve(reference or "raw")
    folder = RunFolder(resumed)
    return saved_recipe(folder, folder.read_info(), trust_code)
